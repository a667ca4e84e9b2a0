"""Proves that a model is linear layers joined by operations that treat each row alone.

Many clients' batches can then go through it as one long batch, with only the linear layers told apart.
"""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx, nn

from hansa import tree
from hansa.local.assignment import Unfit
from hansa.local.network import copy_of
from hansa.local.together import drawing_nothing

_ACTIVATIONS = "relu relu6 leaky_relu elu selu celu gelu silu mish softplus softsign hardtanh hardswish hardsigmoid glu"
_MATHS = "tanh sigmoid exp log log1p abs square sqrt sin cos neg clamp add sub mul div pow softmax log_softmax sum mean"
_SHAPES = "flatten unflatten view reshape squeeze unsqueeze contiguous cat concat stack chunk split size dim float to"
_NAMES = f"{_ACTIVATIONS} {_MATHS} {_SHAPES} normalize logsigmoid truediv floordiv getitem".split()
_FUNCTIONS = {getattr(home, name) for home in (torch, F, operator) for name in _NAMES if hasattr(home, name)}
_MODULES = (
    *(nn.ReLU, nn.ReLU6, nn.LeakyReLU, nn.ELU, nn.SELU, nn.CELU, nn.GELU, nn.SiLU, nn.Mish, nn.Softplus, nn.Softsign),
    *(nn.Hardtanh, nn.Hardswish, nn.Hardsigmoid, nn.GLU, nn.Tanh, nn.Sigmoid, nn.LogSigmoid, nn.Softmax, nn.LogSoftmax),
    *(nn.Identity, nn.Flatten, nn.Unflatten, nn.Dropout, nn.Linear),
    *(nn.LayerNorm, nn.Embedding, nn.Conv1d, nn.Conv2d, nn.MaxPool2d, nn.AvgPool2d),  # if they are frozen
)
_ATTRIBUTES = (("shape",), ("dtype",), ("device",))
_TRIAL_ROWS = 7


class RowwiseGraph:
    """A traced model, run with stand-ins for its trainable linear layers and its dropout."""

    def __init__(self, model: nn.Module, example: Sequence[Tensor]) -> None:
        model = nn.Sequential(model) if isinstance(model, nn.Linear) else model
        self.module = _traced(copy_of(model, sharing=True).train())
        calls = [node for node in self.module.graph.nodes if node.op == "call_module"]
        for node in self.module.graph.nodes:
            _check(node, self.module)
        self.layers = [node.target for node in calls if _is_trained(self.module.get_submodule(node.target))]
        self.drops = any(_dropout_share(node, self.module) for node in self.module.graph.nodes)
        _require_one_use_each(model, [self.module.get_submodule(name) for name in self.layers])
        self._forward = self._rewritten()
        self.flat_layers = self._try_out(copy_of(model, sharing=True), example)

    def __call__(
        self, linear: Callable[[str, Tensor], Tensor], drop: Callable[[Tensor, float], Tensor], *inputs: Tensor
    ) -> Any:
        return self._forward(linear, drop, *inputs)

    def move_to(self, device: torch.device) -> None:
        self.module.to(device)
        self._forward = self._rewritten()  # it holds the buffers itself

    def _rewritten(self) -> fx.GraphModule:
        graph = fx.Graph()
        copies: dict[Any, fx.Node] = {}
        linear, drop = graph.placeholder("stacked_linear"), graph.placeholder("stacked_dropout")
        for node in self.module.graph.nodes:
            source = next(iter(node.all_input_nodes), None)
            if node.op == "call_module" and node.target in self.layers:
                copies[node] = graph.call_function(operator.call, (linear, node.target, copies[source]))
            elif share := _dropout_share(node, self.module):
                copies[node] = graph.call_function(operator.call, (drop, copies[source], share))
            else:
                copies[node] = graph.node_copy(node, copies.__getitem__)
        return fx.GraphModule(self.module, graph)

    def _try_out(self, model: nn.Module, example: Sequence[Tensor]) -> set[str]:
        """Catches a listed operation that is used along the batch. Returns the layers that get one vector a row."""
        inputs = [_made_up(part) for part in example]
        trial = _Trial(self.module)
        torch.default_generator.manual_seed(0)
        together = trial.run(*(part.clone() for part in inputs))
        torch.default_generator.manual_seed(0)
        if not isinstance(together, Tensor) or not _close(together, model.train()(*(part.clone() for part in inputs))):
            raise Unfit("the traced model does not return the model's one tensor")
        apart = [self._seen_by_layers(half) for half in zip(*(part.split(4) for part in inputs), strict=True)]
        if not all(map(_close, self._seen_by_layers(inputs), map(torch.cat, zip(*apart, strict=True)))):
            raise Unfit("a row's output depends on the other rows of its batch")
        return trial.flat_layers

    def _seen_by_layers(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        """Gives each layer's input, and the output. The weights are random, as real ones might hide a path."""
        seen, draw = [], torch.Generator().manual_seed(0)

        def linear(name: str, rows: Tensor) -> Tensor:
            seen.append(rows)
            shape = self.module.get_parameter(f"{name}.weight").shape
            return rows @ (torch.randn(shape, generator=draw).to(rows) / shape[1] ** 0.5).T

        output = self._forward(linear, lambda rows, _: rows, *inputs)
        return [*seen, output]


class _Trial(fx.Interpreter):
    """Checks that the rows stay on the first axis throughout."""

    def __init__(self, module: fx.GraphModule) -> None:
        super().__init__(module)
        self.flat_layers: set[str] = set()
        self._from_rows: set[fx.Node] = set()

    def run_node(self, node: fx.Node) -> Any:
        result = super().run_node(node)
        if node.op == "placeholder" or self._from_rows.intersection(node.all_input_nodes):
            self._from_rows.add(node)
            if any(isinstance(leaf, Tensor) and leaf.shape[:1] != (_TRIAL_ROWS,) for leaf in tree.flatten(result)):
                raise Unfit(f"`{node.name}` moves the rows off the first axis")
        elif node.op == "call_module":
            raise Unfit(f"`{node.target}` is applied to a constant")
        if node.op == "call_module" and result.dim() == 2:
            self.flat_layers.add(str(node.target))
        return result


def _traced(model: nn.Module) -> fx.GraphModule:
    if any(
        m._forward_hooks or m._forward_pre_hooks or m._backward_hooks or m._backward_pre_hooks for m in model.modules()
    ):
        raise Unfit("the model has hooks")
    with drawing_nothing("the model"):
        try:
            traced = fx.symbolic_trace(model)
        except Exception as error:
            raise Unfit(f"torch.fx cannot trace the model ({type(error).__name__})") from error
    # The gradient of a layer's output is needed as it was before any activation.
    for module in traced.modules():
        if getattr(module, "inplace", False):
            module.inplace = False  # type: ignore[assignment]
    for node in traced.graph.nodes:
        if "inplace" in node.kwargs:
            node.update_kwarg("inplace", False)
    return traced


def _check(node: fx.Node, module: fx.GraphModule) -> None:
    if node.op == "call_module":
        layer = module.get_submodule(str(node.target))
        known = type(layer) in _MODULES and (type(layer) is nn.Linear or not _is_trained(layer))
        what = type(layer).__name__
    elif node.op == "call_function":
        known = node.target in _FUNCTIONS or node.target is F.dropout or node.args[1:] in _ATTRIBUTES
        what = getattr(node.target, "__name__", str(node.target))
        known &= node.target is not operator.getitem or len(node.all_input_nodes) == 1  # no index that is computed
    else:
        known, what = node.op != "call_method" or node.target in _NAMES, str(node.target)
    if not known:
        raise Unfit(f"the model uses `{what}`")


def _is_trained(layer: nn.Module) -> bool:
    return any(parameter.requires_grad for parameter in layer.parameters())


def _require_one_use_each(model: nn.Module, layers: Sequence[nn.Module]) -> None:
    used = [parameter for layer in layers for parameter in layer.parameters()]
    trainable = sum(parameter.requires_grad for parameter in model.parameters())
    if len(set(used)) != len(used) or len(used) != trainable or not all(parameter.requires_grad for parameter in used):
        raise Unfit("a parameter is tied, partly frozen, or not used by exactly one call of a linear layer")


def _dropout_share(node: fx.Node, module: fx.GraphModule) -> float:
    if node.op == "call_module" and isinstance(layer := module.get_submodule(str(node.target)), nn.Dropout):
        return layer.p * layer.training
    return node.kwargs["p"] * node.kwargs["training"] if node.target is F.dropout else 0.0  # type: ignore[operator,return-value]


def _made_up(example: Tensor) -> Tensor:
    """Made-up floats differ in every row, which real ones may not. Integers must stay valid, so they are real."""
    rows = example[torch.arange(_TRIAL_ROWS) % len(example)].cpu()
    return torch.rand_like(rows) + 0.5 if rows.is_floating_point() else rows


def _close(first: Tensor, second: Tensor) -> bool:
    return first.shape == second.shape and torch.allclose(first, second, rtol=1e-4, atol=1e-5)
