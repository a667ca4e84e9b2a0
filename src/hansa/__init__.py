"""Federated learning for PyTorch.

The language of computations is written `hansa.map`, `hansa.sum` and so on. It is not in `__all__`, since `import *`
would then hide Python's own functions of those names.
"""

from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from hansa._public import *  # noqa: F403
    from hansa.core.language import *  # noqa: F403
else:
    # PyTorch is imported on first use, so that `hansa --help` does not wait for it.
    _HOMES = ("hansa.core.language", "hansa._public")

    def __getattr__(name: str) -> Any:
        if name == "__all__":
            return import_module("hansa._public").__all__
        if find_spec(f"hansa.{name}"):
            return import_module(f"hansa.{name}")
        for home in map(import_module, _HOMES):
            if name in home.__all__:
                return getattr(home, name)
        raise AttributeError(f"module 'hansa' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return [name for home in map(import_module, _HOMES) for name in home.__all__]
