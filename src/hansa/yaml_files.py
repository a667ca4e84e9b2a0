"""Reads YAML within limits. An alias counts as often as it is used, so a small file cannot stand for a huge one."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import yaml

from hansa.errors import InputError

T = TypeVar("T")

MAX_BYTES, MAX_VALUES, MAX_DEPTH = 2**20, 100_000, 16


def read_yaml(path: Path, kind: str, parse: Callable[[Any], T], *, typed: bool = False) -> T:
    """Gives `parse` a file's content, and puts the path before any complaint. A `kind` is such as "job file".

    Unless `typed`, every scalar stays text for a schema to convert: YAML would read `no` as false, and `1e-3` as text.
    """
    try:
        with path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
        if len(content) > MAX_BYTES:
            raise InputError(f"a {kind} has at most {MAX_BYTES:,} bytes")
        root = yaml.compose(content, yaml.SafeLoader)
        plain = _Walk(kind).plain(root)
        return parse(_typed(root) if typed and root else plain)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}; check the path") from None
    except (yaml.YAMLError, RecursionError) as error:
        raise InputError(f"{path} is not valid YAML: {' '.join(str(error).split())}") from None
    except InputError as error:
        raise type(error)(f"{path}: {error}") from None


def _typed(root: yaml.Node) -> Any:
    try:
        return yaml.constructor.SafeConstructor().construct_document(root)
    except ValueError as error:  # such as a date in a thirteenth month
        raise yaml.YAMLError(error) from None


class _Walk:
    def __init__(self, kind: str) -> None:
        self.kind, self.values = kind, 0

    def plain(self, node: yaml.Node | None, depth: int = 0) -> Any:
        self.values += 1
        if self.values > MAX_VALUES or depth > MAX_DEPTH:
            raise InputError(f"a {self.kind} has at most {MAX_VALUES:,} values, nested {MAX_DEPTH} deep")
        if isinstance(node, yaml.SequenceNode):
            return [self.plain(item, depth + 1) for item in node.value]
        if isinstance(node, yaml.MappingNode):
            return self._mapping(node, depth)
        return None if node is None or node.tag.endswith(":null") else node.value

    def _mapping(self, node: yaml.MappingNode, depth: int) -> dict[str, Any]:
        mapping = {}
        for key, value in node.value:
            if not isinstance(key, yaml.ScalarNode) or key.value in mapping:
                raise InputError(f"line {key.start_mark.line + 1} repeats a key, or has one that is no plain name")
            mapping[key.value] = self.plain(value, depth + 1)
        return mapping
