"""The commands that run a job between real sites."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

from hansa.cli.console import Console, inert, say, show_log
from hansa.cli.finishing import finish, on_ranks
from hansa.cli.options import AS_WRITTEN, Reading, TableJob
from hansa.errors import InputError

if TYPE_CHECKING:
    from hansa.launch.job_file import JobFile

_AGAIN = "The same command goes on from here."


def init(file: Path = Path("job.yaml"), /, *, job: TableJob, quorum: int | None = None) -> None:
    """Write a job file for tables, without any data.

    Args:
        file: The file to write.
        quorum: Let a round go on with this many sites, when others are down.
    """
    write_job(file, job.settings() | {"quorum": quorum})
    if job.secure and not quorum:
        say("note: without --quorum, a coordinator could open a sum over only two sites")


def write_job(file: Path, settings: dict[str, Any]) -> None:
    from hansa.files import atomic_write
    from hansa.launch.job_yaml import as_yaml, parse_job, references

    job = parse_job(settings)
    if not references(settings):  # a user's own code need not be at hand yet
        _explained(job, json=False)  # fails as every site would
    content = as_yaml(job)
    try:
        with atomic_write(file, overwrite=False) as written:
            written.write(content)
    except FileExistsError:
        raise InputError(f"{file} already exists; name another file") from None
    say(f"Wrote {file}. Give each site a copy; `hansa explain {file}` shows what would leave it.")


def explain(job: Path, /, *, json: bool = False) -> None:
    """List everything that can leave a site, and the job's fingerprint.

    Args:
        job: The job file.
        json: Print it as one JSON object.
    """
    from hansa.launch.job_yaml import read_job

    print(_explained(read_job(job), json))


def _explained(file: "JobFile", json: bool) -> str:
    from hansa.launch import explanation, manifests

    if file.vertical:
        from hansa.launch.vertical import explanation as vertical

        return vertical.manifest_of(file).to_json() if json else inert(vertical.explained(file))
    return manifests.manifest_of(file).to_json() if json else inert(explanation.explained(file))


def ledger(file: Path, /, *, delta: float = 1e-5) -> None:
    """Show the privacy that a site has spent on all its jobs together.

    Args:
        file: The ledger, or the folder that holds it.
        delta: The delta at which to state epsilon.
    """
    from hansa.privacy import Ledger

    if not (path := file / "ledger.jsonl" if file.is_dir() else file).is_file():
        raise InputError(f"there is no ledger at {path}; a site has one once it has joined a job with a budget")
    print(f"Spent: {Ledger(path, delta=delta).spent}")


def serve(
    job: Path,
    /,
    *,
    identity: Path,
    listen: str,
    out: Path,
    data: Path | None = None,
    quorum: int | None = None,
    deadline: float | None = None,
    json: bool = False,
    reading: Reading = AS_WRITTEN,
) -> None:
    """Coordinate a job. The same command again resumes it.

    Args:
        job: The job file.
        identity: The hub's folder of keys.
        listen: The address and port, such as 0.0.0.0:7443.
        out: The run's folder.
        data: In a vertical job, the label holder's file.
        quorum: Let a round go on with this many sites, when others are down. By default it waits for all.
        deadline: The most seconds that a step may wait.
        json: Print the result as one JSON object.
    """
    from msgspec.structs import replace

    from hansa.launch import serving
    from hansa.launch.job_yaml import read_job

    given = {name: flag for name, flag in {"quorum": quorum, "deadline": deadline}.items() if flag is not None}
    file = replace(read_job(job), **given)
    show_log()
    if file.vertical:
        from hansa.launch.vertical import sites as vertical

        place, own = vertical.Place(identity, listen, listens=True), reading.of(data) if data else None
        finish(lambda: vertical.train(file, place, own, out, Console()), out, json, _AGAIN)
    elif data:
        raise InputError("the coordinator of this job holds no data; drop --data")
    else:
        finish(lambda: serving.serve(file, identity, listen, out, Console()), out, json, _AGAIN)


def join(
    url: str,
    job: Path,
    /,
    *,
    identity: Path,
    data: Path | None = None,
    out: Path | None = None,
    validation: Path | None = None,
    approve: str | None = None,
    check: bool = False,
    device: str = "cpu",
    patience: float | None = None,
    ledger: Path | None = None,
    cap: float | None = None,
    json: bool = False,
    reading: Reading = AS_WRITTEN,
) -> None:
    """Take part in a job as a site. The same command again goes on after any stop.

    Args:
        url: The coordinator, such as https://hub.example.org:7443.
        job: This site's copy of the job file.
        identity: This site's folder of keys.
        data: This site's file.
        out: A folder for the site's state, its log of what was sent, and the final model.
        validation: For a job that is not on tables, this site's file to validate on.
        approve: Refuse any job but the one with this fingerprint.
        check: Test the connection, certificate, job and data, and train nothing.
        device: Where to train, such as cuda.
        patience: Give up after so many seconds without the coordinator. By default it waits.
        ledger: The file in which privacy spent adds up across jobs. By default it is IDENTITY/ledger.jsonl.
        cap: Refuse any job without a budget, or that would take the ledger above this epsilon at delta 1e-5.
        json: Print the result as one JSON object.
    """
    from hansa.launch.job_yaml import read_job
    from hansa.launch.joining import Joining
    from hansa.privacy import Ledger
    from hansa.site import Site

    if not (out or check):
        raise InputError("name a folder for this site's state with --out")
    file, own = read_job(job), reading.of(data) if data else None
    show_log()
    if file.vertical:
        from hansa.launch.vertical import sites as vertical

        if cap is not None or validation or device != "cpu":
            raise InputError("a vertical job has no privacy budget to --cap, and takes no --validation or --device")
        place = vertical.Place(identity, url, listens=False, patience=patience, approve=approve)
        if out and not check:
            return finish(lambda: vertical.train(file, place, own, out, Console()), out, json, _AGAIN)
        vertical.check(file, place, own, Console())
        return say("The connection, certificate, job and data are in order. Ids are matched when all have joined.")
    spent = Ledger(ledger or identity / "ledger.jsonl", cap=cap)
    site = Site(url, identity, out or Path(), approve=approve, device=device, patience=patience, ledger=spent)
    joining = Joining(site, file, own, validation, Console())

    def work() -> None:
        if not check:
            return finish(joining.join, site.out, json, _AGAIN)
        joining.check()
        return say("The connection, certificate, job and data are in order. Columns are compared when all have joined.")

    return on_ranks(file.parallel, work)
