"""One organisation's share of a federation's run, and what it leaves in its folder."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any

import msgspec
from torch import nn

from hansa.files import read_json, write_json
from hansa.learning.folder import FORMAT_VERSION, RunFolder
from hansa.learning.history import History, Record, plain
from hansa.vertical.epochs import Epochs
from hansa.vertical.holdings import Holding
from hansa.vertical.member import Member
from hansa.vertical.rounds import Schedule, Trained, run_rounds
from hansa.wire.channel import Peers


@dataclass(frozen=True)
class SplitRun:
    """`history` has one record an epoch, and the networks are left as they were after epoch `model_round`.

    `privacy` gives, for each organisation that ran here and declares a mechanism, the total epsilon for one row.
    """

    history: History
    model_round: int
    stopped_early: bool
    privacy: dict[str, dict[str, float]]

    def with_privacy_of(self, runs: Iterable["SplitRun"]) -> "SplitRun":
        return replace(self, privacy={name: costs for run in runs for name, costs in run.privacy.items()})


class _Summary(msgspec.Struct):
    version: int
    rounds: int
    model_round: int
    stopped_early: bool
    privacy: dict[str, float | None]  # None stands for no guarantee


@dataclass(frozen=True)
class Share:
    learner: Epochs
    lead: str
    schedule: Schedule
    folder: RunFolder | None
    on_round: Callable[[Record], object] | None

    async def train(self, peers: Peers) -> SplitRun:
        await self.learner.meet(peers, self.lead)
        trained = await run_rounds(self.learner, peers, self.lead, self.schedule, self.folder, self.on_round)
        if self.folder:
            networks = nn.ModuleList(party.network for party in self.learner.member.parties)
            self.folder.write_model("model.safetensors", networks)
            ending = len(trained.history), trained.model_round, trained.stopped_early
            summary = _Summary(FORMAT_VERSION, *ending, plain(self.learner.privacy()))
            write_json(self.folder.path / "summary.json", summary)
        return self._run(trained)

    def finished(self) -> SplitRun | None:
        """Takes up a run that an earlier process has finished, as the others may have left for good."""
        if not (self.folder and (path := self.folder.path / "summary.json").exists()):
            return None
        summary, progress = read_json(path, _Summary, FORMAT_VERSION), self.folder.latest()
        if progress is None or progress.round != summary.rounds:  # its last checkpoint was damaged
            return None
        history, leads = self.folder.history(summary.rounds), self.learner.member.name == self.lead
        if leads and not self.schedule.has_ended(history):
            return None
        self.learner.restore(progress.state if summary.model_round == progress.round else progress.best)
        return self._run(Trained(history, summary.model_round, summary.stopped_early, progress.extra["mark"]))

    def _run(self, trained: Trained) -> SplitRun:
        privacy = {self.learner.member.name: costs} if (costs := self.learner.privacy()) else {}
        return SplitRun(History(trained.history), trained.model_round, trained.stopped_early, privacy)


def described(member: Member, holdings: tuple[Holding, Holding], schedule: Schedule) -> dict[str, Any]:
    """Gives what must stay the same here for a run to resume. None of it leaves the organisation."""
    return {
        "organisation": member.name,
        "keep": schedule.keep,
        "data": {"training": holdings[0].digest(), "validation": holdings[1].digest()},
        "opts": [msgspec.json.decode(msgspec.json.encode(party.config.opts)) for party in member.parties],
    }
