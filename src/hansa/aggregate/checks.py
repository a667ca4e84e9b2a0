"""Checks of a stage's options. Each takes the option's name and its value."""

import math
from collections.abc import Callable
from typing import Any, TypeAlias

from hansa.errors import InputError, require_between, require_count

Check: TypeAlias = Callable[[str, Any], None]


def number(low: float, high: float = math.inf, ends: str = "()") -> Check:
    return lambda name, option: require_between(name, option, low, high, ends=ends)


def whole(least: int, most: float = math.inf) -> Check:
    return lambda name, option: require_count(name, option, least, most)


def optional(check: Check) -> Check:
    return lambda name, option: None if option is None else check(name, option)


def function(name: str, option: Any) -> None:
    if not callable(option):
        raise InputError(f"`{name}` must be a function, not {option!r}")


positive = number(0)
