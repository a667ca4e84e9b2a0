"""A job file in words, for whoever must approve it."""

from collections.abc import Iterator

from hansa.data.tables import quoted
from hansa.job import Job
from hansa.launch.job_file import JobFile
from hansa.launch.manifests import job_without_data, manifest_of
from hansa.launch.protection import columns_of
from hansa.manifest import Manifest
from hansa.privacy import Spent

_LEGEND = (
    "Contents are written like float32[64, 3]: a table of 64 by 3 numbers. ? is a size that depends on the columns."
)


def explained(file: JobFile) -> str:
    manifest = manifest_of(file, job := job_without_data(file))
    return "\n".join([*_summary(file, job, manifest), _LEGEND, "", str(manifest)])


def _summary(file: JobFile, job: Job, manifest: Manifest) -> Iterator[str]:
    if file.table:
        columns = columns_of(file)
        yield f"The job learns to predict {quoted(columns.label)} from the other columns of each site's table."
        if unused := [name for name in (columns.id, *columns.ignore) if name]:
            yield f"No cell leaves, or is learned from, in: {', '.join(map(quoted, unused))}."
    if file.rounds:
        yield f"It is set to train for {file.rounds} rounds."
    if job.buffering:
        yield f"It is asynchronous: a site keeps its update, and sends it once {job.buffering.buffer} sites have one."
    sources = manifest.settings["sources"]
    yield (
        f"It runs this code of its own: {', '.join(sources)}." if sources else "It runs no code from the job's folder."
    )
    if not job.secure:
        yield "It does not use secure aggregation, so the coordinator sees each site's values."
    if budget := job.privacy:
        limit = Spent(budget.epsilon, budget.delta, budget.unit)
        yield f"Its privacy budget is {limit}. A site stops answering when that is spent."
    else:
        yield "It has no privacy budget, so nothing bounds what the values below reveal of a row."
