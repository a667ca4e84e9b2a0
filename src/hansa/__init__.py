"""Hansa: federated learning for PyTorch. The names of this package are listed in `hansa._public`."""

from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from hansa._public import *  # noqa: F403
else:
    # PyTorch is imported on first use, so that `hansa --help` does not wait for it.

    def __getattr__(name: str) -> Any:
        if find_spec(f"hansa.{name}"):
            return import_module(f"hansa.{name}")
        if name in ["__all__", *__dir__()]:
            return getattr(import_module("hansa._public"), name)
        raise AttributeError(f"module 'hansa' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return import_module("hansa._public").__all__
