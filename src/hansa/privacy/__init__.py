"""Differential privacy: budgets, their accounting, and the ledger of what a site has spent. See docs/privacy.md."""

from hansa.privacy.accounting import Gaussian, Lapse, Skellam, epsilon_of, least_noise
from hansa.privacy.budget import Privacy, Spent
from hansa.privacy.ledger import BudgetError, Ledger
from hansa.privacy.metering import Meter

__all__ = [
    "BudgetError", "Gaussian", "Lapse", "Ledger", "Meter", "Privacy", "Skellam", "Spent", "epsilon_of", "least_noise",
]  # fmt: skip
