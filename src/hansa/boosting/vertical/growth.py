"""The label holder's side of one round's trees."""

import asyncio

import numpy as np

from hansa.boosting.forest import Splits, root_positions
from hansa.boosting.growth import Level
from hansa.boosting.splitting import Choice, choose
from hansa.boosting.vertical.cipher import Cipher
from hansa.boosting.vertical.columns import Columns, Question
from hansa.boosting.vertical.descent import Mask, descend, within_trees
from hansa.boosting.vertical.messages import (
    BestCandidates,
    CandidateCount,
    NodesOfRows,
    NodesToSplit,
    NodesToSum,
    TrainingRows,
    require,
)
from hansa.boosting.vertical.terms import Terms
from hansa.kernels.histograms import Integers
from hansa.wire.channel import Peers


class JointGrowth:
    """Candidates stand in one list: the label holder's, then each partner's, shuffled once a round.

    So a larger sibling's sums are found by subtraction after decrypting, and cost its partner nothing.
    """

    def __init__(self, peers: Peers, cipher: Cipher, terms: Terms, columns: Columns, gradients: Integers) -> None:
        self._peers, self._cipher, self._terms = peers, cipher, terms
        self._columns, self._gradients = columns, gradients
        self.level = Level.roots(terms.trees, np.vstack([gradients.sum(2).T, np.full(len(gradients), columns.rows)]))
        self.positions = root_positions(len(gradients), len(columns.x))
        self.splits: list[Splits] = []
        self.owned: dict[str, list[Mask]] = {partner: [] for partner in peers}
        self.gains, self.partner_gains = np.zeros(columns.x.shape[1]), dict.fromkeys(peers, 0.0)
        self._counts: dict[str, int] = {}

    async def grow(self) -> None:
        await self._open()
        sums = None
        for depth in range(self._terms.trees.depth):
            sums = self.level.completed(await self._wanted_sums(depth), sums)
            choice = choose(sums, self.level.totals, self._terms.trees)
            await self._award(choice)
            owned = {partner: levels[-1] for partner, levels in self.owned.items()}
            self.positions = await descend(self._peers, owned, self.splits[-1], self._columns.x, self.positions, depth)
            self._check_directions(choice)
            self.level = self.level.below(choice)

    async def _open(self) -> None:
        rows = self._columns.rows
        for channel in self._peers.values():
            await channel.send(TrainingRows(rows, len(self._columns.x) - rows))
        for partner, channel in self._peers.items():
            self._counts[partner] = (await channel.receive(CandidateCount)).count
        await self._cipher.send_gradients(list(self._peers.values()), self._gradients)

    async def _wanted_sums(self, depth: int) -> Integers:
        question = Question(self.positions[:, : self._columns.rows], self.level.wanted, depth)
        for channel in self._peers.values():
            await NodesOfRows.send(channel, within_trees(question.positions, depth))
            await NodesToSum.send(channel, self._marked(question.wanted))
        sums = [await asyncio.to_thread(self._columns.left_sums, self._gradients, question)]
        totals = self.level.totals[:, np.searchsorted(self.level.nodes, question.wanted), None]
        for partner, channel in self._peers.items():
            sums.append(await self._cipher.receive_sums(channel, len(question.wanted), self._counts[partner]))
            require(self._are_parts(sums[-1], totals), channel, "sums that no rows of their nodes have")
        return np.concatenate(sums, axis=2)

    def _are_parts(self, sums: Integers, totals: Integers) -> bool:
        bound = sums[2] * self._terms.objective.most_gradient
        return bool(((sums[1:] >= 0) & (sums[1:] <= totals[1:]) & (sums[0] >= -bound) & (sums[0] <= bound)).all())

    async def _award(self, choice: Choice) -> None:
        """Gives each node that is split to the first party that has one of its best candidates."""
        first, split = choice.first, np.flatnonzero(choice.is_split)
        nodes, gains, start = self.level.nodes[split], choice.gain[split], len(self._columns.candidates.feature)
        won = first < start
        self.splits.append(self._columns.splits(first[won], nodes[won], len(self.level.weights)))
        np.add.at(self.gains, self._columns.candidates.feature[first[won]], gains[won])
        for partner, channel in self._peers.items():
            stop = start + self._counts[partner]
            won = (first >= start) & (first < stop)
            self.owned[partner].append(self._marked(nodes[won]))
            self.partner_gains[partner] += gains[won].sum()
            await NodesToSplit.send(channel, self.owned[partner][-1])
            await BestCandidates.send(channel, choice.winners[split[won], start:stop])
            start = stop

    def _check_directions(self, choice: Choice) -> None:
        sizes = np.bincount(self.positions[:, : self._columns.rows].ravel(), minlength=2 * len(self.level.weights))
        wrong = self.level.nodes[sizes[2 * self.level.nodes] != choice.left[2]]
        for partner, channel in self._peers.items():
            require(not self.owned[partner][-1][wrong].any(), channel, "directions that do not fit its sums")

    def _marked(self, nodes: Integers) -> Mask:
        mask = np.zeros(len(self.level.weights), np.bool_)
        mask[nodes] = True
        return mask
