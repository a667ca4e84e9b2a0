"""Several devices inside one party, on torch.distributed. The modules here are internal."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from hansa.parallel.checkpoints import load, save
from hansa.parallel.layers import build_layer
from hansa.parallel.layouts import Layout, files_to_load
from hansa.parallel.leading import RankError, lead
from hansa.parallel.planner import choose
from hansa.parallel.settings import Parallel
from hansa.parallel.shapes import full_shapes, full_tensors, needs_expansion

if TYPE_CHECKING:
    from hansa.parallel.spread import Spread
else:
    # FSDP2 and DTensor take seconds to import, which a run on one device should not wait for.

    def __getattr__(name: str) -> Any:
        if name != "Spread":
            raise AttributeError(f"module 'hansa.parallel' has no attribute {name!r}")
        return import_module("hansa.parallel.spread").Spread


__all__ = [
    "Layout", "Parallel", "RankError", "Spread", "build_layer", "choose", "files_to_load", "full_shapes",
    "full_tensors", "lead", "load", "needs_expansion", "save",
]  # fmt: skip
