"""One linear layer of many clients. Inputs are [clients, rows, features], for the clients that are still training."""

import torch
from torch import Tensor

from hansa.core.blocks import Block, Product, Term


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
    """Shared weights, and each client's change as a term for each step so far: its output gradients and its inputs.

    All clients then share one large matrix product, and no client's own matrix is ever written.
    """

    def __init__(self, start: Tensor, rate: float, keep: float) -> None:
        self.start, self.rate, self.keep = start, rate, keep
        self.terms: list[Term] = []

    @staticmethod
    def pays(shape: torch.Size, steps: int, width: int) -> bool:
        """Each step corrects for all the earlier ones, while a dense copy costs the same at every step."""
        return steps <= 8 and steps * width * sum(shape) <= 0.6 * shape.numel()

    def __call__(self, inputs: Tensor) -> Tensor:
        outputs, clients = inputs @ self.start.T, len(inputs)
        for coefficient, left, right in self.terms:
            outputs.baddbmm_(inputs @ right[:clients].mT, left[:clients], alpha=-coefficient)
        return outputs

    def descend(self, inputs: Tensor, gradient: Tensor) -> None:
        if self.keep != 1:
            for term in self.terms:
                term.left[: len(inputs)] *= self.keep
            gradient = gradient.clone()  # autograd may have given another layer the same tensor
        self.terms.append(Term(self.rate, gradient, inputs))

    def change(self) -> Block:
        return Product(self.terms)
