"""Federated evaluation: each site counts, and only the counts are added up."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from hansa import metrics
from hansa.core import operators
from hansa.core.cohort import Cohort, PerClient
from hansa.core.operators import COUNTS
from hansa.core.process import MeasuredProcess
from hansa.core.types import CLIENTS, AtClients, AtServer, OpaqueType
from hansa.core.value import Value, apply, zip_at
from hansa.errors import ClientError, InputError
from hansa.learning.client import Client, Training
from hansa.learning.round import DATA
from hansa.local.evaluation import LOSS, LOSS_ROWS, Count, Counts, reading_for
from hansa.local.network import Network
from hansa.local.training import LocalTraining
from hansa.metrics import MetricSet, Score, Task

_SCORES = OpaqueType("scores")


@dataclass(frozen=True)
class Evaluation:
    """Scores over all sites' rows, and over each site's own. `evaluation["accuracy"]` is the pooled value."""

    pooled: dict[str, Score]
    sites: dict[str, dict[str, Score]] = field(default_factory=dict)
    task: Task | None = None

    def __getitem__(self, metric: str) -> Any:
        return self.pooled[metric].value

    @property
    def values(self) -> dict[str, Any]:
        return {name: score.value for name, score in self.pooled.items()}

    def __str__(self) -> str:
        return ", ".join(f"{name} {score}" for name, score in self.pooled.items())


@dataclass
class Evaluator:
    """With `fine_tune`, a client's data is a pair: it trains on the first part and is scored on the second."""

    network: Network
    train: Training
    chosen: MetricSet | None
    task: Task | str
    fine_tune: Training | None = None
    seed: int = 0
    _processes: dict[Any, MeasuredProcess] = field(default_factory=dict, init=False)

    def __call__(self, model: Mapping[str, Any], sites: Cohort, *, per_site: bool) -> Evaluation:
        """`model` has the slots `weights` and `buffers`, and perhaps `personal`."""
        task, chosen = self._agree(model, sites)
        finish = partial(_finish, chosen, task)
        finish_each = finish if per_site else None
        total, own = self._run((task, per_site), model, sites, partial(chosen.count, task=task), finish_each)
        if not total:
            raise InputError("the sites have no rows to evaluate on")
        scores = {sites.name(client): scores for client, scores in sorted(own.values.items())} if per_site else {}
        return Evaluation(finish(total), scores, task)

    def _agree(self, model: Mapping[str, Any], sites: Cohort) -> tuple[Task | None, MetricSet]:
        """Settles the task from each site's first batch, and then the metrics."""
        if self.chosen and not self.chosen.needs_task:
            return None, self.chosen
        try:
            task = self.task if isinstance(self.task, Task) else self._infer(model, sites, self.task)
        except (InputError, ClientError):
            if self.chosen or self.task != "auto" or not isinstance(self.train, LocalTraining):
                raise
            return None, metrics.resolve([])  # nobody asked for more than the loss
        return task, self.chosen or metrics.resolve(metrics.default_metrics(task))

    def _infer(self, model: Mapping[str, Any], sites: Cohort, kind: str) -> Task:
        evidence, _ = self._run("evidence", model, sites, metrics.evidence, None, 1)
        if not evidence:
            raise InputError("the sites have no rows to evaluate on")
        loss = getattr(self.train, "loss", None)
        name = getattr(loss, "__name__", type(loss).__name__).lower().replace("_", "")
        # An untrained model's logits can pass for probabilities, but a loss knows which it takes.
        takes_logits = True if "logits" in name or name.startswith("crossentropy") else None
        return metrics.infer_task({n: c for n, c in evidence.items() if n not in (LOSS, LOSS_ROWS)}, kind, takes_logits)

    def _run(self, name: Any, model: Mapping[str, Any], sites: Cohort, *how: Any) -> Any:
        if name not in self._processes:
            self._processes[name] = self._define(*how)
        process = self._processes[name]
        personal = model.get("personal", PerClient(default=self.network.personal))
        personal = personal if self.network.personal else {}
        return process.next(process.initialize(), model["weights"], model["buffers"], personal, sites).result

    def _define(
        self, count: Callable[[Any, Any], Counts], finish: Callable[[Counts], Any] | None, steps: int | None = None
    ) -> MeasuredProcess:
        step = Count(self.network, reading_for(self.train, steps), isinstance(self.train, LocalTraining), count)

        def evaluate(weights: Value, buffers: Value, personal: Value, data: Value) -> Any:
            held = {"weights": operators.broadcast(weights), "buffers": operators.broadcast(buffers)}
            held |= {"personal": personal, "data": data}
            counts = apply(step, [zip_at(self._fine_tuned(weights, held) if self.fine_tune else held, CLIENTS)], COUNTS)
            return operators.tally(counts), finish and operators.map(finish, counts, returns=_SCORES)

        network = self.network
        parameters = {"weights": AtServer(network.weights), "buffers": AtServer(network.buffers)}
        parameters |= {"personal": AtClients(network.personal, all_equal=not network.personal), "data": DATA}
        return MeasuredProcess.traced(evaluate, parameters, self.seed)

    def _fine_tuned(self, weights: Value, held: dict[str, Value]) -> dict[str, Value]:
        practice, test = (operators.map(partial(_half, half), held["data"], returns=DATA.member) for half in (0, 1))
        client = Client(
            self.network, self.fine_tune or self.train, practice, weights, held["buffers"], held["personal"]
        )
        trained = client.train(held["weights"])
        changes = {"weights": trained.update, "buffers": trained.buffers, "personal": trained.personal}
        return {
            part: held[part] - by if getattr(self.network, part) else held[part] for part, by in changes.items()
        } | {"data": test}


def _half(position: int, data: Any) -> Any:
    if not (isinstance(data, tuple | list) and len(data) == 2) or any(hasattr(half, "shape") for half in data):
        raise InputError("to fine-tune, give each client a pair: its data to train on, and its data to score")
    return data[position]


def _finish(chosen: MetricSet, task: Task | None, counts: Counts) -> dict[str, Score]:
    if not counts:
        return {name: Score(None, note="no rows") for name in chosen.names}
    scores = chosen.finish(counts, task)
    if LOSS not in counts:
        return scores
    loss, rows = counts[LOSS].cpu() / counts[LOSS_ROWS], int(counts[LOSS_ROWS])
    return {
        "loss": Score(float(loss), rows=rows) if loss.isfinite() else Score(None, None, rows, "not finite")
    } | scores
