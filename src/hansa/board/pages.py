"""Fills in the templates, with escaping on."""

import base64
import hashlib
import os
from functools import cache
from importlib.resources import files
from typing import Any
from urllib.parse import quote

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from hansa import charts
from hansa.board import answer, comparison, figures, sites, words


def page(template: str, **given: Any) -> bytes:
    return _environment().get_template(template).render(given).encode(errors="replace")


def policy(*, is_live: bool) -> str:
    """Allows the page's own style and, on the board, its own script. Nothing else loads or runs."""
    allowed = f"default-src 'none'; base-uri 'none'; img-src data:; style-src {_hash('style.css')}"
    live = f"script-src {_hash('live.js')}; connect-src 'self'; form-action 'self'; frame-ancestors 'none'"
    return f"{allowed}; " + (live if is_live else "form-action 'none'")


@cache
def _asset(name: str) -> Markup:
    return Markup((files("hansa.board") / "templates" / name).read_text("utf-8"))


def _hash(name: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(_asset(name).encode()).digest()).decode()}'"


@cache
def _environment() -> Environment:
    environment = Environment(
        loader=PackageLoader("hansa.board"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
    )
    in_words = (words.ago, words.capital, words.counted, words.date, words.duration, words.listed, words.size)
    environment.filters |= {each.__name__: each for each in (*in_words, words.meaning, words.metric, words.number)}
    environment.filters |= {"whole": "{:,.0f}".format, "tick": charts.tick_label}
    environment.filters["in_url"] = lambda name: quote(os.fsencode(name))
    environment.globals |= {"asset": _asset, "policy": policy, "figures": figures, "Line": charts.Line}
    environment.globals |= {"answer": answer.answer, "headline": answer.headline, "standings": sites.standings}
    environment.globals |= {"comparisons": comparison.comparisons, "partner_lifts": comparison.partner_lifts}
    return environment
