"""Columns, categories and scales, agreed between sites by sums and unions."""

from hansa.prepare.agreement import agree
from hansa.prepare.columns import Columns
from hansa.prepare.preparation import Preparation
from hansa.prepare.rows import canonical_order, held_out

__all__ = ["Columns", "Preparation", "agree", "canonical_order", "held_out"]
