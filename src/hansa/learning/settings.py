"""A job's settings in plain values, to tell whether a stored run is of the same job."""

import dataclasses
import inspect
import re
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

from hansa.aggregate import Chain


def describe(setting: Any) -> Any:
    """Functions and classes are described by name only. A default is left out, so that new settings can be added."""
    if setting is None or isinstance(setting, bool | int | str):
        return setting
    if isinstance(setting, float):
        return repr(float(setting)) if setting - setting else float(setting)
    if isinstance(setting, Chain):
        return re.sub(r" at 0x[0-9a-f]+", "", repr(setting))
    if isinstance(setting, partial):
        return {"": describe(setting.func)} | describe(dict(enumerate(setting.args)) | setting.keywords)
    if isinstance(setting, Mapping):
        return {str(name): describe(part) for name, part in setting.items()}
    if isinstance(setting, tuple | list):
        return [describe(part) for part in setting]
    if dataclasses.is_dataclass(type(setting)):
        parts = {field: describe(getattr(setting, field.name)) for field in dataclasses.fields(setting) if field.init}
        return {"": type(setting).__name__} | {f.name: part for f, part in parts.items() if part != describe(f.default)}
    return (setting if inspect.isroutine(setting) or inspect.isclass(setting) else type(setting)).__name__


def differences(stored: Any, current: Any, path: str = "") -> Iterator[str]:
    if isinstance(stored, dict) and isinstance(current, dict):
        for name in stored | current:
            inner = f"{path}.{name}".strip(".")
            yield from differences(stored.get(name, "the default"), current.get(name, "the default"), inner)
    elif stored != current:
        yield f"`{path}` was {stored}, and is now {current}"
