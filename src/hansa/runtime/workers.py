"""Worker processes on this machine. Each serves its share of a cohort, and returns one accumulator."""

import multiprocessing
import pickle
import signal
import sys
import traceback
from collections.abc import Callable, Sequence
from multiprocessing.connection import Connection, wait
from typing import Any

import cloudpickle
import torch

from hansa.errors import ClientError, HansaError


class WorkerTraceback(Exception):
    """Shows where in a worker an error was raised."""


def can_fork() -> bool:
    """A forked worker shares the clients' data and starts at once, but autograd fails in it beside an accelerator."""
    return sys.platform == "linux" and not torch.accelerator.is_available()


class Workers:
    """Pickles cross only between this process and its own children."""

    def __init__(self, count: int, serve: Callable[[Any], Any]) -> None:
        context: Any = multiprocessing.get_context("fork" if can_fork() else "spawn")
        self.pipes: list[Connection] = []
        self.processes: list[multiprocessing.Process] = []
        task = serve if can_fork() else cloudpickle.dumps(serve)
        for _ in range(count):
            ours, theirs = context.Pipe()
            self.pipes.append(ours)
            # Not a daemon, as a client's DataLoader may start processes of its own.
            self.processes.append(context.Process(target=_work, args=(theirs, task, ours if can_fork() else None)))
            self.processes[-1].start()
            theirs.close()

    def map(self, requests: Sequence[Any]) -> list[Any]:
        """Gives the replies in the order of the requests. The first error is raised as soon as it comes."""
        pipes = self.pipes[: len(requests)]
        replies: dict[Any, Any] = {}
        try:
            for pipe, request in zip(pipes, requests, strict=True):
                pipe.send_bytes(pickle.dumps(request, pickle.HIGHEST_PROTOCOL))
            while waiting := [pipe for pipe in pipes if pipe not in replies]:
                replies |= {pipe: _received(pipe) for pipe in wait(waiting)}
        except (EOFError, ConnectionError):
            raise HansaError(
                "a worker process died, perhaps for want of memory; `workers=1` runs the clients in this process"
            ) from None
        return [replies[pipe] for pipe in pipes]

    def close(self) -> None:
        for process, pipe in zip(self.processes, self.pipes, strict=True):
            process.kill()
            process.join()
            pipe.close()


def _received(pipe: Any) -> Any:
    reply, failure = pickle.loads(pipe.recv_bytes())
    if failure:
        kind, message, trace = failure
        raise kind(message) from WorkerTraceback(f"\n{trace}")
    return reply


def _work(pipe: Connection, task: Any, inherited: Connection | None) -> None:
    if inherited:
        inherited.close()  # or the pipe would stay open when the parent is killed
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent decides what Ctrl-C means
    torch.set_num_threads(1)
    serve = pickle.loads(task) if isinstance(task, bytes) else task
    try:
        while True:
            pipe.send_bytes(_answer(serve, pipe.recv_bytes()))
    except (EOFError, ConnectionError):
        return


def _answer(serve: Callable[[Any], Any], request: bytes) -> bytes:
    try:
        return pickle.dumps((serve(pickle.loads(request)), None), pickle.HIGHEST_PROTOCOL)
    except Exception as error:
        kind = type(error) if isinstance(error, HansaError) else ClientError
        return pickle.dumps((None, (kind, str(error), traceback.format_exc())))
