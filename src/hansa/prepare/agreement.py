"""Preparation as a federated computation of three exchanges."""

from collections import Counter
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor

from hansa.core import operators
from hansa.core.cohort import Cohort, Remote
from hansa.core.computation import Computation, define
from hansa.core.graph import about
from hansa.core.plain import record_form
from hansa.core.secrecy import Secure
from hansa.core.securing import secured
from hansa.core.types import AtClients, OpaqueType, TensorType, Type
from hansa.core.value import Value
from hansa.data.tables import Table
from hansa.errors import ClientError, InputError
from hansa.prepare import moments, vocabulary
from hansa.prepare.choice import choose_features
from hansa.prepare.columns import Columns
from hansa.prepare.features import Feature
from hansa.prepare.label import choose_label
from hansa.prepare.limits import LEAST_ROWS, MAX_FEATURES
from hansa.prepare.preparation import VERSION, Features, Preparation
from hansa.prepare.reducers import United, entries_of, exact_sum, pooled_union, union
from hansa.prepare.schema import Schema, list_sites, settle
from hansa.prepare.survey import Profile, survey

TABLE, SCHEMA, PREPARATION = OpaqueType("table"), OpaqueType("schema", record_form(Schema)), OpaqueType("preparation")
PROFILES, PAIRS = entries_of(len(Profile._fields)), entries_of(2)
CENTRES = TensorType(torch.float64, (None, len(moments.Centre._fields)))


def agree(sites: Mapping[str, Table] | Cohort, columns: Columns, *, secure: bool | Secure = False) -> Preparation:
    """Agrees on the task and the features without pooling rows. Rows with a blank label take no part.

    With `secure`, every sum is a secure one. Each site's column profiles, and its names of categories and classes,
    still go in the clear.
    """
    sites = sites.everyone() if isinstance(sites, Remote) else sites
    site_name = sites.name if isinstance(sites, Cohort) else list(sites).__getitem__
    if not (count := len(sites.members if isinstance(sites, Cohort) else sites)):
        raise InputError("there is no site; give at least one table")
    if setting := Secure.of(secure):
        setting.least_among(count)
    try:
        preparation, attendance = agreement(columns, site_name, secure=secure).run(
            sites if isinstance(sites, Cohort) else list(sites.values())
        )
    except _SiteInputError as error:
        raise InputError(f"site {site_name(error.args[0])}: {error}") from None
    if attendance.absent:
        raise ClientError(f"preparation needs every site, and {list_sites(attendance.absent)} dropped out; try again")
    return preparation


def agreement(columns: Columns, site_name: Callable[[int], str] = str, *, secure: bool | Secure = False) -> Computation:
    """The computation that `agree` runs. Its graph needs no data, so that every party can derive it."""

    def prepare(tables: Value) -> Value:
        def at_sites(step: Callable[..., Any], returns: Type, *sent: Value) -> Value:
            arguments = (operators.client_number(), tables, *sent)
            return operators.map(partial(_on_labelled_rows, step, columns), *arguments, returns=returns)

        with about("each column's name, kind and number of filled cells"):
            profiles = union(at_sites(partial(survey, columns=columns), PROFILES))
        schema = operators.map(partial(settle, columns=columns, site_name=site_name), profiles, returns=SCHEMA)
        agreed = operators.broadcast(schema)

        with about("the label's classes, however rare, with their numbers of rows"):
            classes = pooled_union(at_sites(partial(vocabulary.class_names, task=columns.task), PAIRS, agreed))
        with about(f"each column's commonest values that {LEAST_ROWS} or more rows hold, with their numbers of rows"):
            common = pooled_union(at_sites(vocabulary.common_values, PAIRS, agreed))
        with about("counts and sums of each column of numbers or dates"):
            sums = exact_sum(at_sites(moments.centre_sums, moments.CENTRE_SUMS, agreed))
        centres = operators.map(moments.find_centres, sums, returns=CENTRES)

        with about("sums of powers of each column of numbers or dates"):
            powers = exact_sum(at_sites(moments.power_sums, moments.POWER_SUMS, agreed, operators.broadcast(centres)))
        return operators.map(partial(_finish, columns), schema, classes, common, centres, powers, returns=PREPARATION)

    return secured(define(prepare, {"tables": AtClients(TABLE)}), secure)


class _SiteInputError(ClientError, InputError):
    """Carries a site's number and message through the runtime, which reports other errors as a crash."""

    def __str__(self) -> str:
        return self.args[1]


def _on_labelled_rows(step: Callable[..., Any], columns: Columns, site: Tensor, table: Table, *sent: Any) -> Any:
    label = columns.label
    try:
        for schema in sent[:1]:
            columns.require_allowed(schema.label.name, (field.name for field in schema.features))
        if label in table and not (labelled := table[label].is_filled).all():
            table = table.take(labelled)
        return step(table, *sent)
    except InputError as error:
        raise _SiteInputError(int(site), str(error)) from None


def _finish(
    columns: Columns, schema: Schema, classes: United, common: United, centres: Tensor, powers: Tensor
) -> Preparation:
    summaries, values = moments.summarise(schema, centres, powers), vocabulary.grouped(common)
    label, notices = choose_label(schema.label, columns, vocabulary.grouped(classes), summaries.get(schema.label.name))
    features = chosen_features(columns.id, schema, values, summaries)
    if not features.parts:
        raise InputError("; ".join(["no column is left to learn from", *features.notices[:10], "add columns or rows"]))
    return Preparation(VERSION, columns.id, features.parts, notices + features.notices, label, schema.label.filled)


def chosen_features(
    id: str | None, schema: Schema, values: Mapping[str, Counter[str]], summaries: Mapping[str, moments.Summary]
) -> Features:
    parts: list[Feature] = []
    notices = list(schema.notices)
    for field in schema.features:
        features, more = choose_features(field, schema.label.filled, values[field.name], summaries.get(field.name))
        parts += features
        notices += more
    if (chosen := Features(VERSION, id, tuple(parts), notices)).width > MAX_FEATURES:
        raise InputError(f"the columns make over {MAX_FEATURES:,} features; leave some out with --ignore")
    return chosen
