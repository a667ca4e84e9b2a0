"""The commands that run on one machine."""

import itertools
import re
import shlex
import sys
from collections.abc import Callable
from contextlib import redirect_stdout
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

from cyclopts import Parameter

from hansa.cli.console import Console, say


@Parameter(name="*", group="Reading files")
@dataclass(frozen=True, kw_only=True)
class Reading:
    """How files are read, where they do not say.

    Args:
        encoding: Of text files that are not UTF-8, such as cp1252.
        sheet: The sheet of a workbook.
        decimal: The decimal mark, if 1,234 could be read either way.
        dates: Whether day or month comes first, if 01/02/2024 could be read either way.
    """

    encoding: str | None = None
    sheet: str | None = None
    decimal: Literal[",", "."] | None = None
    dates: Literal["dmy", "mdy"] | None = None


AS_WRITTEN = Reading()
Repeatable = Annotated[list[str] | None, Parameter(consume_multiple=False)]
AnyText = Annotated[str | None, Parameter(allow_leading_hyphen=True)]


def train(
    files: list[Path],
    /,
    *,
    label: str,
    out: Path | None = None,
    test: Repeatable = None,
    id: str | None = None,
    ignore: Repeatable = None,
    positive: AnyText = None,
    task: Literal["binary", "multi", "regression"] | None = None,
    model: str = "mlp",
    rounds: int | None = None,
    seed: int = 0,
    device: str = "cpu",
    json: bool = False,
    reading: Reading = AS_WRITTEN,
) -> None:
    """Train one model on each site's table, and show what each site gains.

    Args:
        files: One CSV, TSV, Parquet or xlsx file a site.
        label: The column to predict.
        out: A new folder for the run. By default it is runs/LABEL.
        test: A file to score the model on. May be repeated.
        id: The column that names a row. It is copied to scores, and not learned from.
        ignore: A column to leave out. May be repeated.
        positive: The positive class of a binary task. By default it is the last in sorted order.
        task: By default it is inferred from the label.
        model: mlp, linear, or your own as module:name.
        rounds: Run exactly this many rounds.
        seed: Decides the initial model, the batches and the rows held out.
        device: Where to train, such as cuda.
        json: Print the result as one JSON object.
    """
    from hansa.launch.job_yaml import anchored, parse_job

    table = {"label": label, "id": id, "ignore": ignore or [], "positive": positive} | asdict(reading)
    settings = {"table": table, "task": task, "model": model, "rounds": rounds, "seed": seed}
    settings |= {"sites": list(map(str, files)), "test": test, "simulator": {"device": device}}
    _start(anchored(parse_job(settings), Path.cwd()), out or _free_folder(label), json)


def run(job: Path, /, *, out: Path | None = None, json: bool = False) -> None:
    """Run a job file in simulation.

    Args:
        job: The job file. Every run's folder has one, job.yaml.
        out: A new folder for the run. By default it is under runs/.
        json: Print the result as one JSON object.
    """
    from hansa.launch.job_yaml import read_job

    _start(read_job(job), out or _free_folder(job.stem), json)


def resume(run: Path, /, *, json: bool = False) -> None:
    """Continue a simulation that was stopped or killed.

    Args:
        run: The run's folder.
        json: Print the result as one JSON object.
    """
    _simulate(lambda simulation: simulation.resume(run, Console()), run, json)


def predict(run: Path, file: Path, /, *, out: Path, overwrite: bool = False, reading: Reading = AS_WRITTEN) -> None:
    """Score the rows of a file with a trained model.

    Args:
        run: The run's folder.
        file: The rows to score. It needs no label.
        out: The CSV file to write.
        overwrite: Replace that file if it exists.
    """
    from hansa.launch import prediction
    from hansa.launch.job_file import Spelling

    rows = prediction.predict(run, file, out, Spelling(**asdict(reading)), overwrite, Console())
    say(f"Wrote {rows:,} rows to {out}")


def _free_folder(name: str) -> Path:
    stem = re.sub(r"\W+", "-", name).strip("-")[:60] or "run"
    folders = (Path("runs", stem if number == 1 else f"{stem}-{number}") for number in itertools.count(1))
    return next(folder for folder in folders if not folder.exists())


def _start(file: Any, out: Path, json: bool) -> None:
    _simulate(lambda simulation: simulation.start(file, out, Console()), out, json)


def _simulate(action: Callable[[Any], Any], out: Path, json: bool) -> None:
    try:
        from hansa.cli import closing
        from hansa.launch import simulation

        with redirect_stdout(sys.stderr if json else sys.stdout):  # whatever a user's code prints
            outcome = action(simulation)
    except KeyboardInterrupt:
        advice = f"The run is saved. To go on: hansa resume {shlex.quote(str(out))}"
        raise KeyboardInterrupt(advice if (out / "job.yaml").exists() else "Nothing was written.") from None
    (closing.print_json if json else closing.print_tables)(outcome, out)
