"""A run as a notebook shows it."""

from typing import Any

from jinja2 import Template

from hansa.charts import Chart, Line
from hansa.privacy import Spent

_PAGE = """
<div style="font-family: system-ui, sans-serif">
  <p>
    <b>{{ "{:,}".format(run.rounds) }} round{{ "s" if run.rounds != 1 }}</b>
    {{- ", stopped early" if run.stopped_early }}.
    {% if run.model == "best" %}The model is that of round {{ run.best_round }}, the best.{% endif %}
    {% if privacy %}Privacy spent: {{ privacy }}.{% endif %}
  </p>
  <div style="display: flex; flex-wrap: wrap; gap: 1.5em">
  {% for chart in charts %}
    <div style="width: 22em; max-width: 100%">
      <b>{{ chart.title }}</b>
      {% for line in chart.lines %}
        <span style="color: {{ line.colour }}; margin-left: 0.6em">{{ "╍" if line.pen else "━" }}</span>
        {{ line.name }} {{ "%.4g" % line.y[-1] }}
      {% endfor %}
      {{ chart.svg }}
    </div>
  {% endfor %}
  </div>
</div>
"""


def as_html(summary: dict[str, Any], privacy: Spent | None) -> str:
    lines: dict[str, list[Line]] = {}
    for pen, (kind, name) in enumerate([("metrics", "training"), ("validation", "validation")]):
        for metric, series in summary[kind].items():
            if points := [(round, score) for round, score in series if isinstance(score, int | float)]:
                rounds, scores = zip(*points, strict=True)
                lines.setdefault(metric, []).append(Line(name, rounds, scores, pen))
    charts = [Chart(metric, own) for metric, own in lines.items()]
    return Template(_PAGE, autoescape=True).render(run=summary, privacy=privacy, charts=charts)
