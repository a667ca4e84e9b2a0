"""A model's `forward` as a graph of PyTorch's own layers and functions.

`torch.fx.symbolic_trace` patches the class `nn.Module` while it works, which breaks any model that another thread runs.
Here only the traced model's own layers are changed.
"""

from functools import partial
from typing import Any

from torch import Tensor, fx, nn
from torch.fx.proxy import GraphAppendingTracer

from hansa.local.assignment import Unfit


def is_layer(module: nn.Module) -> bool:
    """Says whether a module is one node of the graph, and is not looked into."""
    return type(module).__module__.startswith(("torch.nn.", "torch.ao.nn.")) and not isinstance(module, nn.Sequential)


def traced(model: nn.Module, inputs: int) -> fx.GraphModule:
    """The graph takes over the model's layers, so the model should be a copy."""
    tracer, layers = _Tracer(model), {name: module for name, module in model.named_modules() if is_layer(module)}
    for name, layer in layers.items():
        layer.forward = partial(tracer.call, name)
    try:
        output = model(*(tracer.create_proxy("placeholder", f"input_{number}", (), {}) for number in range(inputs)))
        tracer.graph.output(tracer.create_arg(output))
    except Unfit:
        raise
    except Exception as error:
        raise Unfit(f"torch.fx cannot trace the model ({type(error).__name__})") from error
    for layer in layers.values():
        del layer.forward
    return fx.GraphModule(model, tracer.graph)


class _Tracer(GraphAppendingTracer):
    def __init__(self, model: nn.Module) -> None:
        super().__init__(fx.Graph())
        self.model, self.names = model, {buffer: name for name, buffer in model.named_buffers()}

    def call(self, layer: str, *args: Any, **kwargs: Any) -> fx.Proxy:
        return self.create_proxy("call_module", layer, args, kwargs)

    def create_arg(self, a: Any) -> Any:
        if not isinstance(a, Tensor):
            return super().create_arg(a)
        if a.requires_grad:
            raise Unfit("a parameter is used outside its layer")
        if a not in self.names:
            self.names[a] = f"traced_constant_{len(self.names)}"
            self.model.register_buffer(self.names[a], a.detach())
        return self.graph.get_attr(self.names[a])
