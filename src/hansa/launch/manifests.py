"""The manifest of a job file. Every party derives it from its own copy, with no data."""

import sys
from pathlib import Path
from types import SimpleNamespace
from typing import cast

from hansa.core.computation import Computation
from hansa.launch.building import python_plan, table_plan
from hansa.launch.job_file import JobFile, agreed_settings
from hansa.launch.job_yaml import references
from hansa.launch.protection import agreement_of
from hansa.manifest import Manifest, hash_sources
from hansa.prepare import Preparation
from hansa.prepare.limits import MAX_CLASSES
from hansa.runtime.flows import flows_of

PREPARATION, OUTCOME = "preparation", "outcome"  # what the coordinator announces


def manifest_of(file: JobFile) -> Manifest:
    settings = agreed_settings(file)
    if file.table:
        largest = table_plan(file, _largest(file.table.most_features, file.privacy and file.privacy.clients)).job
        flows = flows_of(preparing(file)) + flows_of(largest.computations, at_most=True)[1:]
    else:
        manifest = python_plan(file).job.manifest()
        flows, settings = manifest.flows, settings | {"built": manifest.settings}
    return Manifest(settings | {"sources": hash_sources(_sources(file))}, flows)


def preparing(file: JobFile) -> dict[str, Computation]:
    return {PREPARATION: agreement_of(file)}


def _largest(width: int, sites: int | None) -> Preparation:
    """Stands for the largest preparation that the job allows."""
    classes = [str(number) for number in range(MAX_CLASSES)]
    return cast(Preparation, SimpleNamespace(kind="multi", classes=classes, width=width, rows=10**6, sites=sites or 2))


def _sources(file: JobFile) -> set[str]:
    """Lists the job's own modules, which building it has imported, and the files that it lists."""
    modules = [reference.partition(":")[0].removesuffix(".py") for reference in references(agreed_settings(file))]
    paths = [getattr(sys.modules.get(module), "__file__", None) for module in modules]
    return {path for path in paths if path and file.code and Path(path).is_relative_to(file.code)} | set(file.sources)
