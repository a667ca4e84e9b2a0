"""Metrics made of counts and sums, so that they pool across batches and sites by addition."""

from hansa.metrics.catalog import default_metrics as default_metrics
from hansa.metrics.catalog import higher_is_better as higher_is_better
from hansa.metrics.custom import Metric
from hansa.metrics.score import Score
from hansa.metrics.sets import MetricSet as MetricSet
from hansa.metrics.sets import resolve as resolve
from hansa.metrics.tasks import Task
from hansa.metrics.tasks import evidence as evidence
from hansa.metrics.tasks import infer_task as infer_task
from hansa.metrics.tasks import scores as scores

__all__ = ["Metric", "Score", "Task"]
