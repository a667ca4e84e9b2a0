"""Takes any container apart into plain ones, and puts it together again from a template."""

import copy
import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import optree
from torch import Tensor

from hansa import tree
from hansa.errors import InputError
from hansa.tree import Struct, Tree

TreePath: TypeAlias = tuple[Any, ...]  # the names and positions that lead from the root to a value
Plain: TypeAlias = dict[Any, Any] | list[Any] | tuple[Any, ...] | Struct

SCALARS = (type(None), bool, int, float, str)


def as_plain(value: Any) -> Plain | None:
    """Views a container's top level as a dict, list, tuple or Struct. A record gives a dict, and a leaf None."""
    if isinstance(value, Tensor) or type(value) in SCALARS:
        return None
    if type(value) in (dict, list, tuple, Struct):
        return value
    if isinstance(value, Mapping) or dataclasses.is_dataclass(type(value)) or optree.is_namedtuple_instance(value):
        return dict(tree.elements(value))
    if not tree.is_container(value):
        return None
    children, _, entries, _ = optree.tree_flatten_one_level(value, namespace="hansa")
    return tuple(children) if entries == tuple(range(len(children))) else dict(zip(entries, children, strict=True))


def steps(plain: Plain) -> list[tuple[Any, Any]]:
    """Pairs each child with its name, or with its position if it has none."""
    if isinstance(plain, dict):
        return list(plain.items())
    return [(index if name is None else name, child) for index, (name, child) in enumerate(tree.elements(plain))]


def leaves(value: Tree, path: TreePath = ()) -> Iterator[tuple[TreePath, Any]]:
    """Lists the leaves with their paths. None counts as a leaf."""
    if (plain := as_plain(value)) is None:
        yield path, value
    else:
        for step, child in steps(plain):
            yield from leaves(child, (*path, step))


def show_path(path: TreePath) -> str:
    """Joins a path with slashes. The root is called "value"."""
    return "/".join(map(str, path)) if path else "value"


def shaped_like(stored: Tree, like: Tree, path: TreePath = ()) -> Tree:
    """Checks a tree of plain containers against a template, and gives it the template's classes.

    None, an empty dict or an empty list in the template accepts anything, and leaves what is inside it plain.
    """
    if like is None or (isinstance(like, dict | list) and not like):
        return _refill_mapping(like, stored) if isinstance(like, dict) and isinstance(stored, dict) else stored
    expected = as_plain(like)
    if (found := _describe(stored)) != (wanted := _describe(like if expected is None else expected)):
        raise InputError(f"`{show_path(path)}` is {found}, but {wanted} was expected")
    if expected is None:
        return stored
    templates, children = dict(steps(expected)), dict(steps(stored))
    if missing := [step for step in templates if step not in children]:
        raise InputError(f"`{show_path((*path, missing[0]))}` was expected, but is not stored")
    if extra := [step for step in children if step not in templates]:
        raise InputError(f"`{show_path((*path, extra[0]))}` is stored, but was not expected")
    shaped = {step: shaped_like(child, templates[step], (*path, step)) for step, child in children.items()}
    return _refill_mapping(like, shaped) if isinstance(like, dict) else _rebuild(like, [shaped[s] for s in templates])


def _describe(value: Any) -> str:
    """Says all that a stored value must share with its template, children aside."""
    if isinstance(value, Tensor):
        return f"a {value.dtype} tensor of shape {tuple(value.shape)}"
    if type(value) in SCALARS:
        return "a plain value"
    return "a dict or record" if isinstance(value, dict) else f"a {type(value).__name__}"


def _refill_mapping(like: dict[Any, Any], items: dict[Any, Any]) -> dict[Any, Any]:
    mapping = copy.copy(like)  # This keeps a defaultdict's factory and a state dict's metadata.
    mapping.clear()
    mapping.update(items)
    return mapping


def _rebuild(like: Any, children: Sequence[Any]) -> Tree:
    if dataclasses.is_dataclass(type(like)):
        return _rebuild_dataclass(like, children)
    if isinstance(like, Mapping):
        return dict(zip(like, children, strict=True))
    _, metadata, _, unflatten = optree.tree_flatten_one_level(like, namespace="hansa")
    return unflatten(metadata, children)


def _rebuild_dataclass(like: Any, children: Sequence[Any]) -> Any:
    pairs = list(zip(dataclasses.fields(like), children, strict=True))
    record = type(like)(**{field.name: child for field, child in pairs if field.init})
    for field, child in pairs:
        if not field.init:
            object.__setattr__(record, field.name, child)
    return record
