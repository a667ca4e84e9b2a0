"""Typed values as the lists, dicts, scalars and tensors that can cross between parties. The type is never sent."""

from typing import Any

import msgspec
from torch import Tensor

from hansa.core import types
from hansa.core.conform import conform, unpack
from hansa.core.types import OpaqueType, PlainForm, SequenceType, StructType, TensorType, Type
from hansa.errors import DefinitionError, InputError


def to_plain(type_: Type, value: Any) -> Any:
    """A container becomes the flat list of its leaves, in the type's order."""
    if isinstance(type_, StructType):
        return _leaves(type_, value)
    if isinstance(type_, SequenceType):
        return [to_plain(type_.element, item) for item in value]
    if isinstance(type_, OpaqueType):
        return _form(type_).write(value)
    return conform(type_, value, "a value")


def from_plain(type_: Type, plain: Any) -> Any:
    """Reads what another party wrote. Anything but a value of the type is an InputError, which quotes none of it."""
    if isinstance(type_, StructType):
        if not isinstance(plain, list) or len(plain) != len(list(types.leaves(type_))):
            raise InputError("a container has the wrong number of values")
        parts = iter(plain)
        return types.fill(type_, lambda leaf: from_plain(leaf, next(parts)))
    if isinstance(type_, SequenceType) and isinstance(plain, list):
        return [from_plain(type_.element, item) for item in plain]
    if isinstance(type_, OpaqueType):
        try:
            return _form(type_).read(plain)
        except (IndexError, TypeError, ValueError):
            raise InputError(f"a value should be {type_}") from None
    if isinstance(type_, TensorType) and isinstance(plain, Tensor):
        return conform(type_, plain, "a value")
    raise InputError(f"a value should be {type_}")


def require_plain(type_: Type) -> None:
    for leaf in types.leaves(type_):
        if isinstance(leaf, SequenceType):
            require_plain(leaf.element)
        elif isinstance(leaf, OpaqueType):
            _form(leaf)


def record_form(kind: Any) -> PlainForm:
    """Gives the form of a dataclass or msgspec record with plain fields."""
    return PlainForm(msgspec.to_builtins, lambda plain: msgspec.convert(plain, kind))


def _leaves(type_: Type, value: Any) -> list[Any]:
    if not isinstance(type_, StructType):
        return [to_plain(type_, value)]
    parts = zip(type_.members, unpack(type_, value, "a value"), strict=True)
    return [leaf for member, part in parts for leaf in _leaves(member, part)]


def _form(type_: OpaqueType) -> PlainForm:
    if type_.form is None:
        raise DefinitionError(f"a value of the type `{type_}` cannot be sent or stored between real sites; use tensors")
    return type_.form
