"""Fuzzes one parser, guided by coverage of Hansa's own code, and goes on after a finding.

python fuzz/run.py job --seconds 300 --work build/fuzz
python fuzz/run.py job --replay build/fuzz/job/findings/*
"""

import argparse
import importlib
import json
import os
import random
import re
import resource
import signal
import sys
import time
import traceback
from pathlib import Path
from tempfile import TemporaryDirectory
from types import FrameType, ModuleType

import atheris
from targets import NAMES

MOST_BYTES = 4096  # of an input, which is therefore far too small to need the time or the memory below
MOST_SECONDS = 10
MOST_GROWTH_KB = 256 * 1024


class HangError(BaseException):
    """No parser's `except Exception` may swallow this."""


class Campaign:
    """Keeps a target's corpus, findings, log and summary in one folder. A later run there adds to them."""

    def __init__(self, target: ModuleType, folder: Path) -> None:
        self.target, self.folder = target, folder
        for name in ("corpus", "findings", "scratch"):
            (folder / name).mkdir(parents=True, exist_ok=True)
        summary = folder / "summary.json"
        earlier = json.loads(summary.read_text()) if summary.exists() else {}
        self.executions, self.spent = earlier.get("executions", 0), earlier.get("cpu_seconds", 0)

    def run(self, seconds: float) -> None:
        """Never returns, as libFuzzer does not."""
        for number, seed in enumerate(self.target.seeds(self.folder / "scratch")):
            (self.folder / "corpus" / f"seed-{number}").write_bytes(seed)
        words = ("".join(f"\\x{byte:02x}" for byte in word.encode()) for word in self.target.WORDS if word)
        (self.folder / "dictionary").write_text("".join(f'"{word}"\n' for word in words))
        flags = [f"-dict={self.folder}/dictionary", f"-artifact_prefix={self.folder}/findings/"]
        flags += [f"-max_len={MOST_BYTES}", "-len_control=0", "-report_slow_units=1000"]  # it times by the wall clock
        os.dup2(os.open(self.folder / "log", os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o666), sys.stderr.fileno())
        signal.signal(signal.SIGPROF, _hang)
        atheris.Setup([sys.argv[0], str(self.folder / "corpus"), *flags], self._execute, custom_mutator=self._mutate)
        self._summarised = time.process_time()
        self._end = self._summarised + seconds
        atheris.Fuzz()

    def _mutate(self, data: bytes, most: int, seed: int) -> bytes:
        rng = random.Random(seed)
        reshaped = self.target.mutate(data, rng) if rng.random() < 0.6 else None
        return reshaped[:most] if reshaped else atheris.Mutate(data, most)

    def _execute(self, data: bytes) -> None:
        try:
            self._check_within_limits(data)
        except (KeyboardInterrupt, SystemExit):
            raise
        except BaseException as error:  # a panic in Polars is no Exception
            self._keep(data, error)
        self.executions += 1
        if (now := time.process_time()) > min(self._summarised + 10, self._end):  # a crash must not lose the count
            summary = self._summarise(now)
            if now > self._end:
                print(summary, flush=True)
                os._exit(0)

    def _check_within_limits(self, data: bytes) -> None:
        before = _peak_kb()
        signal.setitimer(signal.ITIMER_PROF, MOST_SECONDS)
        try:
            self.target.check(data, self.folder / "scratch")
        finally:
            signal.setitimer(signal.ITIMER_PROF, 0)
        if _peak_kb() - before > MOST_GROWTH_KB:
            raise MemoryError

    def _keep(self, data: bytes, error: BaseException) -> None:
        """Keeps the shortest input for each type of error and the innermost line of ours that it passed."""
        frames = [(frame.f_globals.get("__name__", ""), line) for frame, line in traceback.walk_tb(error.__traceback__)]
        module, line = next((place for place in frames[::-1] if place[0].startswith(("hansa", "targets"))), frames[0])
        path = self.folder / "findings" / f"{type(error).__name__}-{module}-{line}"
        if not path.exists() or len(data) < path.stat().st_size:
            path.write_bytes(data)

    def _summarise(self, now: float) -> str:
        self.spent, self._summarised = self.spent + now - self._summarised, now
        edges = re.findall(rb"cov: (\d+)", (self.folder / "log").read_bytes())
        summary = {
            "target": self.folder.name,
            "cpu_seconds": round(self.spent, 1),
            "executions": self.executions,
            "edges": int(edges[-1]) if edges else 0,
            "findings": sorted(path.name for path in (self.folder / "findings").iterdir()),
        }
        (self.folder / "summary.json").write_text((line := json.dumps(summary)) + "\n")
        return line


def replay(target: ModuleType, paths: list[Path]) -> bool:
    """Prints what each input raises, and says whether any did."""
    failed = False
    for path in paths:
        with TemporaryDirectory() as scratch:
            try:
                target.check(path.read_bytes(), Path(scratch))
                print(f"{path}: passes")
            except Exception:
                failed = True
                print(f"{path}: {traceback.format_exc(-3)}")
    return failed


def _hang(number: int, frame: FrameType | None) -> None:
    raise HangError


def _peak_kb() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("target", choices=NAMES)
    parser.add_argument("--seconds", type=float, default=60, help="of CPU time")
    parser.add_argument("--work", type=Path, default=Path("build/fuzz"), help="keeps the corpus and the findings")
    parser.add_argument("--replay", type=Path, nargs="*", help="checks these inputs instead")
    options = parser.parse_args()
    if options.replay is not None:
        sys.exit(replay(importlib.import_module(f"targets.{options.target}"), options.replay))
    with atheris.instrument_imports(include=["hansa"]):
        target = importlib.import_module(f"targets.{options.target}")
    Campaign(target, options.work / options.target).run(options.seconds)


if __name__ == "__main__":
    main()
