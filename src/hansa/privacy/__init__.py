"""The accounting behind `hansa.Privacy` and `hansa.Ledger`."""

from hansa.privacy.accounting import Gaussian, Lapse, Skellam, epsilon_of, least_noise
from hansa.privacy.budget import Privacy as Privacy
from hansa.privacy.budget import Spent
from hansa.privacy.ledger import BudgetError
from hansa.privacy.ledger import Ledger as Ledger
from hansa.privacy.metering import Meter as Meter

__all__ = ["BudgetError", "Gaussian", "Lapse", "Skellam", "Spent", "epsilon_of", "least_noise"]
