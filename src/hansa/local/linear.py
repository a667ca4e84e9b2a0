"""One linear layer of many clients. Inputs are [clients, rows, features], for the clients that are still training."""

import torch
from torch import Tensor

from hansa.core.blocks import Block, Product


def product(inputs: Tensor, weight: Tensor) -> Tensor:
    # The BLAS is faster with the weights on the left.
    return torch.bmm(weight, inputs.mT).mT


class Stack:
    """A copy of a tensor for each client, stepped in place by plain SGD. `keep` is what the proximal pull leaves."""

    def __init__(self, start: Tensor, rate: float, keep: float) -> None:
        self.start, self.rate, self.keep = start, rate, keep
        self.now = start.clone(memory_format=torch.contiguous_format)
        self.is_shared = start.stride(0) == 0  # until the first step

    def pulled(self, clients: int) -> Tensor:
        now = self.now[:clients]
        return now if self.keep == 1 else now.lerp_(self.start[:clients], 1 - self.keep)

    def change(self) -> Block:
        return Block(torch.sub(self.start, self.now, out=self.now))


class Bias(Stack):
    def descend(self, gradient: Tensor) -> None:
        self.pulled(len(gradient)).sub_(gradient.sum(1), alpha=self.rate)


class Dense(Stack):
    def __call__(self, inputs: Tensor) -> Tensor:
        if self.is_shared:
            return (self.start[0] @ inputs.flatten(0, 1).T).T.unflatten(0, inputs.shape[:2])
        return product(inputs, self.now[: len(inputs)])

    def descend(self, inputs: Tensor, gradient: Tensor) -> None:
        self.is_shared = False
        self.pulled(len(inputs)).baddbmm_(gradient.mT, inputs, alpha=-self.rate)


class Factored:
    """Shared weights, and each client's change as `left.mT @ right`: its output gradients and inputs so far.

    All clients then share one large matrix product, and no client's own matrix is ever written.
    """

    def __init__(self, start: Tensor, clients: int, rows: int, rate: float, keep: float) -> None:
        self.start, self.rate, self.keep = start, rate, keep
        self.left, self.right = (start.new_empty(clients, rows, size) for size in start.shape)
        self.filled = 0

    @staticmethod
    def pays(shape: torch.Size, rows: int) -> bool:
        """The corrections grow with the rows seen, while a dense copy costs the same at every step."""
        return rows * sum(shape) <= 0.6 * shape.numel()

    def __call__(self, inputs: Tensor) -> Tensor:
        outputs = inputs @ self.start.T
        if not self.filled:
            return outputs
        left, right = (factor[: len(inputs), : self.filled] for factor in (self.left, self.right))
        return torch.baddbmm(outputs, inputs @ right.mT, left, alpha=-1)

    def descend(self, inputs: Tensor, gradient: Tensor) -> None:
        clients, new = len(inputs), slice(self.filled, self.filled + inputs.shape[1])
        if self.keep != 1:
            self.left[:clients, : self.filled] *= self.keep
        torch.mul(gradient, self.rate, out=self.left[:clients, new])
        self.right[:clients, new] = inputs
        if clients < len(self.left):
            self.left[clients:, new] = self.right[clients:, new] = 0
        self.filled = new.stop

    def change(self) -> Block:
        return Product(self.left, self.right)
