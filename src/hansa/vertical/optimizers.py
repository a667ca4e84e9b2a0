"""Optimizers as party files name them."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from hansa.errors import InputError, require_between
from hansa.vertical.party_file import Opt, as_number


class FTRL(Optimizer):
    """Follow the regularised leader, with a rate for each coordinate (McMahan et al., 2013)."""

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 1e-3,
        *,
        initial_accum: float = 0.1,
        lr_power: float = -0.5,
        l1: float = 0.0,
        l2: float = 0.0,
        weight_decay: float = 0.0,
    ) -> None:
        settings = {"initial_accum": initial_accum, "l1": l1, "l2": l2, "weight_decay": weight_decay}
        for name, value in settings.items():
            require_between(name, value, 0)
        require_between("lr", lr, 0, ends="()")
        require_between("lr_power", lr_power, -float("inf"), 0, ends="(]")
        super().__init__(params, settings | {"lr": lr, "lr_power": lr_power})

    def step(self, closure: Any = None) -> Any:
        loss = closure() if closure else None
        with torch.no_grad():
            for group in self.param_groups:
                for weight in group["params"]:
                    if weight.grad is not None:
                        self._update(weight, weight.grad.to_dense(), group)
        return loss

    def _update(self, weight: Tensor, gradient: Tensor, group: Mapping[str, Any]) -> None:
        if not (state := self.state[weight]):
            state.update(squares=torch.full_like(weight, group["initial_accum"]), linear=torch.zeros_like(weight))
        squares, linear, power = state["squares"], state["linear"], -group["lr_power"]
        gradient = gradient.add(weight, alpha=group["weight_decay"])
        before = squares.pow(power)
        after = squares.addcmul_(gradient, gradient).pow(power)
        linear.add_(gradient).addcmul_(after - before, weight, value=-1 / group["lr"])
        shrunk = (linear.sign() * group["l1"] - linear) / (after / group["lr"] + 2 * group["l2"])
        weight.copy_(torch.where(linear.abs() > group["l1"], shrunk, 0))


def build(opt: Opt, parameters: Sequence[Tensor], key: str) -> Optimizer:
    """Makes the optimizer that the file describes at `key`."""
    kind = FTRL if opt.type == "FTRL" else getattr(torch.optim, opt.type, None)
    if not (isinstance(kind, type) and issubclass(kind, Optimizer)):
        raise InputError(
            f"`{key}.type` is {opt.type!r}, which is neither FTRL nor in torch.optim; pass your own as `optimizers=`"
        )
    if opt.hyper_parameters is None:
        raise InputError(f"`{key}.hyper_parameters` is missing; write `{{}}` for the optimizer's defaults")
    try:
        return kind(parameters, **_arguments(opt.type, opt.hyper_parameters))
    except (TypeError, ValueError) as error:
        raise InputError(f"`{key}.hyper_parameters` do not suit {opt.type}: {error}") from None


def loss_scale(opt: Opt, key: str) -> float:
    scale = as_number((opt.hyper_parameters or {}).get("loss_scale", 1.0))
    require_between(f"{key}.hyper_parameters.loss_scale", scale, 0, ends="()")
    return float(scale)


def _arguments(kind: str, given: Mapping[str, Any]) -> dict[str, Any]:
    """Turns MindSpore's names and defaults into PyTorch's."""
    arguments = {name: as_number(value) for name, value in given.items() if name not in ("loss_scale", "use_locking")}
    if "learning_rate" in arguments:
        arguments["lr"] = arguments.pop("learning_rate")
    if "beta1" in arguments or "beta2" in arguments:
        arguments["betas"] = arguments.pop("beta1", 0.9), arguments.pop("beta2", 0.999)
    return {"lr": 0.1} | arguments if kind == "SGD" else arguments
