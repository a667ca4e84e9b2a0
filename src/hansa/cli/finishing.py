"""Runs a command's work to its end, and prints the result."""

import sys
from collections.abc import Callable
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

from hansa.errors import HansaError
from hansa.files import NoRoomError


def finish(work: Callable[[], Any], out: Path, json: bool, how_to_go_on: str) -> None:
    try:
        with redirect_stdout(sys.stderr if json else sys.stdout):  # whatever a user's code prints
            outcome = work()
    except KeyboardInterrupt:
        is_begun = (out / "job.yaml").exists()
        raise KeyboardInterrupt(f"The run is saved. {how_to_go_on}" if is_begun else "Nothing was written.") from None
    except NoRoomError as error:
        if not (out / "job.yaml").exists():
            raise
        raise HansaError(f"{error}. {how_to_go_on}") from None
    from hansa.cli import closing

    (closing.print_json if json else closing.print_tables)(outcome, out)
