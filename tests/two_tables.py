"""Made-up tables of the same people, for vertical jobs."""

import numpy as np
from commands import write


def people(count, seed=0):
    """Whether one defaults depends on the bank's `debt` a little, and on the shop's `spend` and `tier` a lot."""
    draw = np.random.default_rng(seed)
    debt, spend, visits = draw.normal(size=(3, count)).round(3)
    tier = draw.choice(["gold", "plain"], count)
    risk = debt + 3 * spend + 2 * (tier == "plain") - 1
    columns = {
        "customer": [f"person-{seed}-{row:05}" for row in range(count)],
        "default": np.where(risk + draw.logistic(size=count) / 2 > 0, "yes", "no"),
        "loss": (1000 + 50 * risk).round(2),
        "grade": np.array(list("ABC"))[np.digitize(risk, [-1.5, 1.5])],
        "debt": debt,
        "spend": spend,
        "tier": tier,
        "visits": visits,
    }
    return [dict(zip(columns, cells, strict=True)) for cells in zip(*columns.values(), strict=True)]


def bank_and_shop(folder, count=400, seed=0, label="default"):
    """The bank lacks the first tenth of the people, and the shop, whose rows run backwards, the last."""
    rows, tenth = people(count, seed), count // 10
    return [
        write(folder / "bank.csv", rows[tenth:], ["customer", "debt", label]),
        write(folder / "shop.csv", rows[:-tenth][::-1], ["spend", "customer", "tier"]),
    ]
