"""Release managers: how results leave a program.

A manager is any callable `(value, key) -> None`. Those here resolve references first, and the wrappers do so before
they pass a value on, so a plain function can stand wherever a manager does.
"""

import copy
import itertools
import logging
import operator
import time
from collections.abc import Callable
from datetime import timedelta
from pathlib import Path
from typing import TypeAlias

from torch import Tensor

from hansa import tree
from hansa.core.references import resolve
from hansa.errors import InputError, require_count
from hansa.files import PathLike
from hansa.runs.containers import TreePath, as_plain, leaves, steps
from hansa.runs.storage import save_tree
from hansa.tree import Tree

ReleaseManager: TypeAlias = Callable[[Tree, int], None]

_NOTHING = object()


class ToMemory:
    """Keeps a copy of each value in `values`, by key, so that later training does not change it."""

    def __init__(self) -> None:
        self.values: dict[int, Tree] = {}

    def __call__(self, value: Tree, key: int) -> None:
        value = resolve(value)
        # `deepcopy` refuses a tensor with a gradient history, such as a loss, so it is handed ready copies.
        tensors = {id(leaf): leaf.detach().clone() for _, leaf in leaves(value) if isinstance(leaf, Tensor)}
        self.values[key] = copy.deepcopy(value, tensors)


def to_log(logger: logging.Logger | None = None) -> ReleaseManager:
    """Logs each value at level INFO, by default to the logger "hansa"."""
    target = logger or logging.getLogger("hansa")
    return lambda value, key: target.info("release %s: %s", key, resolve(value))


def to_files(folder: PathLike) -> ReleaseManager:
    """Stores each value as `release_<key>.safetensors`, for `load_tree`. Releasing a key again replaces its file."""

    def release(value: Tree, key: int) -> None:
        save_tree(Path(folder) / f"release_{operator.index(key)}.safetensors", resolve(value), overwrite=True)

    return release


def to_all(*managers: ReleaseManager) -> ReleaseManager:
    """Releases to each manager in turn."""

    def release(value: Tree, key: int) -> None:
        value = resolve(value)
        for manager in managers:
            manager(value, key)

    return release


def filtered(manager: ReleaseManager, keep: Callable[[TreePath], bool]) -> ReleaseManager:
    """Releases the leaves whose path, a tuple of names and positions, is kept. If none is, nothing is released.

    Records become dicts, as they may have lost fields.

    >>> release = filtered(print, lambda path: path[-1] == "loss")
    >>> release({"train": {"loss": 0.5, "rows": 9}, "weights": [1, 2]}, 7)
    {'train': {'loss': 0.5}} 7
    """

    def release(value: Tree, key: int) -> None:
        if (kept := _select(resolve(value), keep, ())) is not _NOTHING:
            manager(kept, key)

    return release


def _select(value: Tree, keep: Callable[[TreePath], bool], path: TreePath) -> Tree:
    if (plain := as_plain(value)) is None:
        return value if keep(path) else _NOTHING
    children = [_select(child, keep, (*path, step)) for step, child in steps(plain)]
    names = [name for name, _ in tree.elements(plain)]
    kept = [(name, child) for name, child in zip(names, children, strict=True) if child is not _NOTHING]
    return tree.build(type(plain), kept) if kept else _NOTHING


def periodic(manager: ReleaseManager, every: int | timedelta) -> ReleaseManager:
    """Passes on calls number `every`, `2 * every` and so on, or the first call each time that long has passed."""
    if isinstance(every, timedelta):
        return _when(_timer(every), manager)
    require_count("every", every)
    calls = itertools.count(1)
    return _when(lambda: next(calls) % every == 0, manager)


def delayed(manager: ReleaseManager, start: int) -> ReleaseManager:
    """Passes on call number `start`, counting from one, and all later calls."""
    require_count("start", start)
    calls = itertools.count(1)
    return _when(lambda: next(calls) >= start, manager)


def _when(is_due: Callable[[], bool], manager: ReleaseManager) -> ReleaseManager:
    def release(value: Tree, key: int) -> None:
        if is_due():  # A skipped value is never waited for.
            manager(resolve(value), key)

    return release


def _timer(period: timedelta) -> Callable[[], bool]:
    if period <= timedelta(0):
        raise InputError(f"`every` must be a positive length of time, not {period!r}")
    last = time.monotonic()

    def is_due() -> bool:
        nonlocal last
        now = time.monotonic()
        if due := now - last >= period.total_seconds():
            last = now
        return due

    return is_due
