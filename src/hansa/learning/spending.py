"""A run's own account. Each round is charged before it starts, so one that is run again is charged again."""

import secrets
from collections.abc import Mapping, Sequence
from pathlib import Path

from hansa.core.cohort import Cohort, Remote, Runtime
from hansa.errors import InputError
from hansa.files import PathLike
from hansa.learning.mechanisms import Central, Mechanism
from hansa.privacy import Ledger, Meter, Privacy
from hansa.privacy.accounting import Release
from hansa.privacy.cohorts import Metered, meters_for


class Spending:
    """The account is in the folder `out`, if there is one. `ledgers` are those of simulated sites."""

    def __init__(
        self, mechanism: Mechanism, sites: Runtime, out: PathLike | None, ledgers: Mapping[str, Ledger]
    ) -> None:
        privacy = mechanism.privacy
        if ledgers and isinstance(sites, Remote):
            raise InputError("real sites keep their own ledgers; leave `ledgers` out")
        cohort = sites.settings.get("cohort", len(sites.members))
        if isinstance(mechanism, Central):
            _require_central(cohort / len(sites.members), ledgers)
        if (failing := int(sites.settings.get("dropout", 0) * cohort)) and 1 < mechanism.quorum > cohort - failing:
            raise InputError(f"{failing} clients drop out of every round; give the budget `dropouts={failing}` or more")
        self.mechanism, self.meter = mechanism, run_meter(out, privacy)
        self._site_meters = meters_for(ledgers, sites, f"training {secrets.token_hex(8)}", privacy)
        self._has_begun = False

    def begin(self, rounds_left: int) -> None:
        for meter in self._site_meters.values():
            meter.ledger.require_room(self.mechanism.planned(self.mechanism.multiplier, rounds_left), meter.budget.unit)
        if not self.meter.ledger.releases():
            self.meter.charge(self.mechanism.privacy.earlier)

    def affords(self, round: int) -> bool:
        return self.meter.affords(self._due(round))

    def admit(self, invited: Cohort, round: int) -> Cohort:
        self.meter.charge(self._due(round))
        self._has_begun = True
        return Metered(self.mechanism.cohort(invited, round), self._site_meters)

    def _due(self, round: int) -> Sequence[Release]:
        """A period is paid for as it starts, and again by a run that resumes within it."""
        is_paid = self._has_begun and (round - 1) % self.mechanism.period
        return () if is_paid else self.mechanism.releases(self.mechanism.multiplier)


def run_meter(out: PathLike | None, privacy: Privacy) -> Meter:
    return Meter(Ledger(None if out is None else Path(out, "ledger.jsonl")), "run", privacy)


def _require_central(share_drawn: float, ledgers: Mapping[str, Ledger]) -> None:
    if ledgers:
        raise InputError("the coordinator adds this job's noise, so no site can keep a ledger of it; drop `ledgers`")
    if share_drawn < 1:
        raise InputError(
            "a cohort drawn from the seed is not the sample that the accountant assumes; "
            f"leave `cohort` out, and give the budget `sampling={share_drawn:g}`"
        )
