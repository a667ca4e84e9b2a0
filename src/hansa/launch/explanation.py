"""A job file in words, for whoever must approve it."""

from collections.abc import Iterable, Iterator

from hansa.boosting import Boosting
from hansa.data.tables import quoted
from hansa.job import Job
from hansa.launch.job_file import JobFile
from hansa.launch.manifests import job_without_data, manifest_of
from hansa.launch.protection import columns_of
from hansa.manifest import Manifest
from hansa.prepare.limits import LEAST_ROWS
from hansa.privacy import Privacy, Spent

_WEAK_EPSILON, _WEAK_DELTA = 10, 1e-4
_LEGEND = (
    "Contents are written like float32[64, 3]: a table of 64 by 3 numbers. ? is a size that depends on the columns."
)


def explained(file: JobFile) -> str:
    manifest = manifest_of(file, job := job_without_data(file))
    sections = {
        "What it does": _purpose(file, job, manifest),
        "What others see": _visibility(file, job),
        "Its guarantee": _guarantee(job.privacy, bool(job.secure)),
    }
    summary = ["\n  ".join([f"{title}:", *lines]) for title, lines in sections.items()]
    bounds = " Sizes are for the largest table that the job allows, and usually far smaller." * bool(file.table)
    return "\n\n".join([*summary, _LEGEND + bounds, str(manifest)])


def _purpose(file: JobFile, job: Job, manifest: Manifest) -> Iterator[str]:
    if file.table:
        columns, declared = columns_of(file), file.privacy and file.privacy.declared
        used = _listed([*declared.bounds, *declared.categories], but=columns.label) if declared else ""
        source = f"only these columns: {used}" if declared and declared.complete else "all other columns of the tables"
        yield f"The job learns to predict {quoted(columns.label)} from {source}."
        if unused := _listed([columns.id, *columns.ignore]):
            yield f"No cell leaves, or is learned from, in: {unused}."
    if file.rounds:
        yield f"It is set to train for {file.rounds} rounds."
    if job.buffering:
        yield f"It is asynchronous: a site keeps its update, and sends it once {job.buffering.buffer} sites have one."
    sources = ", ".join(manifest.settings["sources"])
    yield f"It runs this code of its own: {sources}." if sources else "It runs no code from the job's folder."


def _visibility(file: JobFile, job: Job) -> Iterator[str]:
    yield "The coordinator and every site get the model, after each round and at the end."
    if not job.secure:
        yield "It does not use secure aggregation, so the coordinator sees each site's values."
    elif file.quorum:
        yield f"The coordinator sees numbers only as sums over {file.quorum} sites or more."
    else:
        yield "The coordinator sees numbers only as sums, but the job sets no `quorum`, so two sites can make a sum."
    if file.table and not (file.privacy and file.privacy.declared.complete):
        held = "whose count passes a noisy threshold" if file.privacy else f"that {LEAST_ROWS} or more of its rows hold"
        classes = "" if file.privacy else ", and all its classes"
        yield f"It reads each site's column names, and each category {held}{classes}. No mask hides that text."
    if isinstance(job, Boosting):
        yield "Trees are grown from counts of rows by range of each column, and those show much more than a network's."


def _guarantee(budget: Privacy | None, is_secure: bool) -> Iterator[str]:
    if not budget:
        yield "It has no privacy budget, so nothing bounds what the values below reveal of a row."
        return
    yield f"Its privacy budget is {Spent(budget.epsilon, budget.delta, budget.unit)}."
    if budget.epsilon > _WEAK_EPSILON or budget.delta > _WEAK_DELTA:
        yield f"WARNING: with epsilon above {_WEAK_EPSILON} or delta above {_WEAK_DELTA:g}, that promises little."
    if budget.unit == "record":
        yield "A record is one row. A person who has several rows is protected less."
    if budget.unit == "client" and not is_secure:
        yield "The coordinator adds the noise, so the guarantee does not hold against the coordinator."
        return
    if not is_secure or budget.honest == 1:
        yield "Each site adds all of its noise itself, so the guarantee holds against everyone else together."
    elif budget.colluders:
        yield f"Sites share out the noise. That holds against the coordinator with up to {budget.colluders} of them."
    else:
        yield "Sites share out the noise, and `colluders` is 0, so the guarantee does not hold against another site."
    yield "A site stops answering when the budget is spent."


def _listed(names: Iterable[str | None], but: str | None = None) -> str:
    return ", ".join(quoted(name) for name in names if name and name != but)
