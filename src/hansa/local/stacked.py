"""The engine for dense networks: many clients' batches go through the model as one."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from hansa.core.blocks import Block
from hansa.local.assignment import Assignment, Unfit
from hansa.local.batches import loss_of
from hansa.local.descent import StackedDescent
from hansa.local.linear import Bias, Dense, Factored, product
from hansa.local.loop import Loop
from hansa.local.losses import StackedLoss
from hansa.local.network import load, tensors_of
from hansa.local.rowwise import RowwiseGraph
from hansa.local.timetable import Lesson, Timetable
from hansa.local.together import Models, Together, drawing_nothing


class Stacked(Together):
    def __init__(self, loop: Loop, example: Sequence[Tensor]) -> None:
        super().__init__(loop)
        if self.loss is None or len(example) < 2:
            raise Unfit("the loss is not a function of outputs and labels")
        self.graph = RowwiseGraph(self.network.template, example[:-1])
        if self.graph.drops and self.device.type != "cpu":
            raise Unfit("its dropout masks would differ from the loop's on this device")
        if self.network.personal.keys() - self.network.trainable:
            raise Unfit("a buffer is personal")
        self.graph.move_to(self.device)
        *inputs, labels = (part[:2].to(self.device) for part in example)
        outputs = self.graph.module(*inputs)
        with drawing_nothing("the loss"):
            loss_of(self.loss, outputs, labels)
        self.stacked_loss = StackedLoss(self.loss)

    def names(self, layer: str) -> tuple[str, str | None]:
        """Gives the names of a layer's weight and bias."""
        prefix = "" if isinstance(self.network.template, nn.Linear) else f"{layer}."
        return f"{prefix}weight", f"{prefix}bias" if f"{prefix}bias" in self.network.trainable else None

    def models(self, assignment: Assignment, timetable: Timetable) -> Models:
        constants = tensors_of(self.graph.module)
        load(constants, {name: assignment.shared[name] for name in self.network.buffers if name in constants})
        if self.sgd_rate is None or assignment.correction:
            return _Optimized(self, assignment)
        return _InPlace(self, assignment, timetable, self.sgd_rate * assignment.factor)


class _Layers(ABC):
    """Autograd finds only the gradient of each layer's output. What the weights do with it is up to a subclass."""

    def __init__(self, engine: Stacked, assignment: Assignment) -> None:
        self.engine, self.assignment = engine, assignment
        # Seeded as the loop seeds the global generator, so the masks are the loop's.
        self.generators = [torch.Generator().manual_seed(key) for key in assignment.keys.tolist() if engine.graph.drops]

    @abstractmethod
    def linear(self, weight: str, bias: str | None, inputs: Tensor) -> Tensor: ...

    def backward(self, lesson: Lesson) -> tuple[Tensor, list[tuple[str, str | None, Tensor, Tensor]]]:
        """Gives the clients' losses, and for each layer its names, its inputs and its output's gradient."""
        clients, width = lesson.tensors[0].shape[:2]
        calls, outputs = [], []

        def linear(layer: str, rows: Tensor) -> Tensor:
            names, inputs = self.engine.names(layer), rows.reshape(clients, -1, rows.shape[-1])
            calls.append((*names, inputs.detach()))
            outputs.append(self.linear(*names, inputs).requires_grad_())
            return outputs[-1].reshape(*rows.shape[:-1], -1)

        def drop(rows: Tensor, share: float) -> Tensor:
            mask = rows.new_zeros(clients, width, *rows.shape[1:])
            for own, size, generator in zip(mask, lesson.sizes.tolist(), self.generators, strict=False):
                own[:size].bernoulli_(1 - share, generator=generator)
            return rows * mask.flatten(0, 1).div_(1 - share or 1)

        predictions = self.engine.graph(linear, drop, *(part.flatten(0, 1) for part in lesson.tensors[:-1]))
        losses = self.engine.stacked_loss(predictions.unflatten(0, (clients, width)), lesson)
        gradients = torch.autograd.grad(losses.sum(), outputs)
        return losses.detach(), [(*call, gradient) for call, gradient in zip(calls, gradients, strict=True)]

    def unchanged_buffers(self) -> dict[str, Block]:
        return {
            name: Block(torch.zeros_like(self.assignment.stacked_start(name))) for name in self.engine.network.buffers
        }


class _InPlace(_Layers):
    """Plain SGD, which needs no gradient of the weights: the step is one matrix product added in place."""

    def __init__(self, engine: Stacked, assignment: Assignment, timetable: Timetable, rate: float) -> None:
        super().__init__(engine, assignment)
        keep, steps = 1 - rate * engine.training.proximal, int(timetable.steps[0])
        self.weights: dict[str, Dense | Factored] = {}
        self.biases: dict[str, Bias] = {}
        for layer in engine.graph.layers:
            weight, bias = engine.names(layer)
            can_factor = weight in assignment.shared and layer in engine.graph.flat_layers
            if can_factor and Factored.pays(assignment.shape(weight), steps, timetable.width):
                self.weights[weight] = Factored(assignment.shared[weight], rate, keep)
            else:
                self.weights[weight] = Dense(assignment.stacked_start(weight), rate, keep)
            if bias:
                self.biases[bias] = Bias(assignment.stacked_start(bias), rate, keep)

    def linear(self, weight: str, bias: str | None, inputs: Tensor) -> Tensor:
        outputs = self.weights[weight](inputs)
        return outputs.add_(self.biases[bias].now[: len(inputs), None]) if bias else outputs

    def learn(self, lesson: Lesson) -> Tensor:
        losses, layers = self.backward(lesson)
        for weight, bias, inputs, gradient in layers:
            self.weights[weight].descend(inputs, gradient)
            if bias:
                self.biases[bias].descend(gradient)
        return losses

    def changes(self) -> dict[str, Block]:
        return {name: part.change() for name, part in (self.weights | self.biases).items()} | self.unchanged_buffers()


class _Optimized(_Layers):
    def __init__(self, engine: Stacked, assignment: Assignment) -> None:
        super().__init__(engine, assignment)
        self.descent = StackedDescent(engine.training, engine.network.trainable, assignment, engine.sgd_rate)

    def linear(self, weight: str, bias: str | None, inputs: Tensor) -> Tensor:
        outputs = product(inputs, self.descent.parameters[weight].detach())
        return outputs.add_(self.descent.parameters[bias].detach()[:, None]) if bias else outputs

    def learn(self, lesson: Lesson) -> Tensor:
        def backward() -> Tensor:
            losses, layers = self.backward(lesson)
            for weight, bias, inputs, gradient in layers:
                self.descent.parameters[weight].grad = gradient.mT @ inputs
                if bias:
                    self.descent.parameters[bias].grad = gradient.sum(1)
            return losses

        self.descent.keep(len(lesson.sizes))
        return self.descent.step(backward)

    def changes(self) -> dict[str, Block]:
        return self.descent.changes() | self.unchanged_buffers()
