"""Columns, categories and scales, agreed between sites by sums and unions."""

from hansa.prepare.agreement import agree
from hansa.prepare.columns import Columns
from hansa.prepare.preparation import Preparation
from hansa.prepare.private.agreement import agree_privately
from hansa.prepare.private.declared import Declared
from hansa.prepare.rows import canonical_order, held_out

__all__ = ["Columns", "Declared", "Preparation", "agree", "agree_privately", "canonical_order", "held_out"]
