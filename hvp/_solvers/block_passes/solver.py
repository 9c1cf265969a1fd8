"""Block Davidson from a sample's eigenvectors, with the search for missed ones in the same passes.

The sample only gives the start. Every value and residual comes from products with all the data.
Each pass adds the residuals of the pairs that have not converged. As in `certification`, a residual
includes a bound on the error of cheap products, and a pair for which that is too much is audited
with a true product. Where blocks make slow progress, Lanczos takes over.
"""

import math
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from hvp._operators import blocks, by_batch, interface
from hvp._operators.base import Operator
from hvp._operators.terms import Term, add_weighted
from hvp._params.space import Vector, zero_vector
from hvp._results.status import Status
from hvp._runtime import processes
from hvp._runtime.xla import is_top_level
from hvp._solvers import data_spread
from hvp._solvers.block_passes import rows, saving, start
from hvp._solvers.block_passes.saving import Record, State
from hvp._solvers.block_passes.search import Search
from hvp._solvers.block_passes.subspace import Pairs, Subspace
from hvp._solvers.core import arguments
from hvp._solvers.core.watch import Watch
from hvp._solvers.thick_restart import Eigenpairs, Inputs

_FEWEST_BATCHES = 32  # With fewer, a sample is either too poor or too dear.
_SIDES = {"largest": (1,), "smallest": (-1,), "magnitude": (1, -1), "both": (1, -1)}
_GUARDS = 2  # vectors beyond the wanted ones, since the sample may rank those wrongly
_TEMPORARIES = 4
_RANDOM_SHARES = 0.1, 0.01  # of a sampled and of a given start, if no search follows
_MOST_AUDITS = 5
_SAME_DIRECTION = 0.999  # as a cosine
# Lanczos can use little of what blocks have found, so it pays only if they are very slow.
_RECENT_PASSES, _MOST_PASSES_AHEAD = 5, 25
_MOST_ENTRIES_BY_BATCH = 2**23


class Handover(NamedTuple):
    """What Lanczos goes on from."""

    start: Vector | None
    products: int


def _width(wanted: int, which: str) -> int:
    return wanted + _GUARDS * (2 if which == "both" else 1)


def _capacity(A: Operator, wanted: int, which: str) -> int:
    """How many rows to hold, each with its product. A search holds three vectors."""
    spare = arguments.spare_vectors(A) - 3 * len(_SIDES[which]) - _TEMPORARIES
    return min(spare // 2, 4 * _width(wanted, which) + 8, interface.space_of(A).size // 2)


def pays(A: Operator, wanted: int, which: str, budget: int, given: Vector | None) -> bool:
    """Whether there are many batches, and memory and products enough for a few blocks.

    Short products over a list are quicker in one loop on the device.
    """
    width, plans = _width(wanted, which), interface.traits_of(A).plans
    return (
        (by_batch.batch_count(A) or 0) >= _FEWEST_BATCHES
        and is_top_level()
        and (by_batch.is_run_by_host(A) or any(plan.has_long_products for plan in plans))
        and _capacity(A, wanted, which) >= max(2 * width, len(given[0]) if given else 0)
        and budget >= start.most_products(width) + 4 * width
    )


class _Review(NamedTuple):
    """Of the leading pairs."""

    pairs: Pairs
    residuals: np.ndarray  # as the products give them
    errors: np.ndarray  # how far cheap products can have moved those
    targets: np.ndarray
    blurs: np.ndarray  # the targets, or the noise of cheap products where that is larger

    @property
    def bounds(self) -> np.ndarray:
        return np.hypot(self.residuals, self.errors)


@dataclass
class BlockPasses:
    A: Operator
    wanted: int
    which: str
    inputs: Inputs
    watch: Watch
    _state: State = field(init=False)
    _review: _Review = field(init=False)
    _weights: np.ndarray = field(init=False)  # of the batches, in the last pass
    _audited_stderr: list[float] = field(default_factory=list)  # of the subspace's landmarks

    def __post_init__(self) -> None:
        self._space, self.width = interface.space_of(self.A), _width(self.wanted, self.which)
        self._capacity = max(_capacity(self.A, self.wanted, self.which), 2 * self.width)
        self._options = Inputs(*processes.to_host(tuple(self.inputs)))
        self._exact, self._is_both = interface.exact(self.A), self.which == "both"

    def run(self, given: Vector | None) -> Eigenpairs | Handover:
        checkpoint, saved = self.watch.checkpoint, None
        with self.watch.entered():
            if checkpoint is not None:
                options = {"wanted": self.wanted, "which": self.which}
                saved = saving.resumed(checkpoint, self.A, options, self.inputs, given)
            try:
                if saved is None:
                    self._begin(given)
                else:
                    self._state = saved
                    self._review = self._reviewed()
                is_handed_over = saved and checkpoint and checkpoint.next_phase({}).peek()
                status = None if is_handed_over else self._to_the_end()
            except _NonFinite:
                return self._failed()
            if checkpoint is not None:
                saving.save(checkpoint, self._state)
        return self._handover(given) if status is None else self._outcome(status)

    def _draw(self) -> Vector:
        self._state.record.draws += 1
        return rows.random(self._space, self._options.seed, self._state.record.draws)

    def _begin(self, given: Vector | None) -> None:
        subspace, record = Subspace(self._space, self.which), Record([math.nan] * self.wanted)
        self._state = State(subspace, record)
        columns = len(given[0]) if given else 0
        count = 0 if columns >= self.wanted else self.width
        guess = start.from_sample(self.A, self.which, count, self._capacity, self._draw)
        record.sample_norm, record.mean, record.products = guess.norm, guess.mean, guess.products
        for i in range(columns + count):
            is_given = i < columns
            vector = rows.row(self._space, given or (), i) if is_given else guess.vectors.pop(0)
            if not self._options.verify:
                parts = [rows.normalized(vector)[0], self._draw()]
                vector = rows.combine(self._space, [1, _RANDOM_SHARES[is_given]], parts)
            subspace.append(vector, self._draw)
        batches = by_batch.batch_count(self.A) or 0
        # Audits give the error from the data for nothing.
        will_audit = self._options.error > self._options.tol
        if not will_audit and batches * self._capacity**2 <= _MOST_ENTRIES_BY_BATCH:
            subspace.by_batch = np.zeros((batches, 0, 0))
        self._cheap_pass()

    def _reviewed(self, leading: int | None = None) -> _Review:
        subspace, record, options = self._state.subspace, self._state.record, self._options
        pairs = subspace.pairs(leading)
        record.norm = max(record.norm, float(np.abs(pairs.values).max()))
        values, coordinates = (x[: self.width + 1] for x in pairs)
        residuals = [rows.normalized(x)[1] for x in map(subspace.residual, values, coordinates)]
        variances = np.einsum("ij,jk,ik->i", coordinates, subspace.covariance, coordinates)
        # A few passes need not have seen the far end of the spectrum.
        scales = np.sqrt(np.maximum(variances, 0)) * max(record.norm, record.sample_norm)
        targets = np.maximum(options.tol * np.abs(values), float(options.eps) * record.norm)
        blurs = np.maximum(targets, options.noise * scales) if self._exact else targets
        return _Review(pairs, np.array(residuals), options.error * scales, targets, blurs)

    def _to_the_end(self) -> Status | None:
        """None if Lanczos would do better."""
        state, record, checkpoint = self._state, self._state.record, self.watch.checkpoint
        while True:
            review, wanted = self._review, np.s_[: self.wanted]
            is_open = (review.bounds > review.targets)[wanted]
            is_doubtful = is_open & (review.errors > 0.8 * review.targets)[wanted]
            is_blurred = is_doubtful & (review.residuals <= 0.9 * review.blurs)[wanted]
            corrected = np.flatnonzero(is_open & ~is_blurred)
            if not is_open.any() and not self._open_sides():
                self._note_data_stderr()
                return Status.CONVERGED
            left = int(self._options.max_products - math.ceil(record.products))
            if left >= 3 * self.width and self._is_slow(corrected):
                return None
            if checkpoint and checkpoint.is_due(math.ceil(record.products) + self.width):
                saving.save(checkpoint, state)
            room = left - (self.wanted if self._exact else 0) - len(self._open_sides())
            # The noise in a residual can look like a missed eigenvalue.
            is_noisy = is_blurred.any() and not state.searches and self._threats().any()
            can_search = bool(self._open_sides()) and not is_noisy
            if room > 0 and (corrected.size or state.found or can_search):
                self._correct(corrected, room)
            elif is_doubtful.any() and left > 0:
                self._audit(np.flatnonzero(is_doubtful)[:left])
            else:
                self._note_data_stderr()
                return Status.MAX_PRODUCTS

    def _open_sides(self) -> list[int]:
        sides = _SIDES[self.which] if self._options.verify else ()
        return [side for side in sides if side not in self._state.record.cleared]

    def _edge(self, side: int) -> float:
        """An eigenvalue beyond it would displace a wanted one, by more than both can be wrong."""
        values = self._review.pairs.values[: self.wanted]
        merits = np.abs(values) if self.which == "magnitude" else side * values
        own = np.s_[int(side < 0) :: 2] if self._is_both else np.s_[:]
        return side * float((merits + 2 * self._review.targets[: self.wanted])[own].min())

    def _threats(self) -> np.ndarray:
        """Which pairs have such large residuals that they may yet cross an edge."""
        residuals, mean = self._review.residuals, self._state.record.mean
        is_threat = np.zeros(len(residuals), bool)
        for side in _SIDES[self.which]:
            edge = self._edge(side)
            gaps = side * (edge - self._review.pairs.values[: len(residuals)])
            is_threat |= (gaps > 0) & (residuals**2 > 0.3 * gaps * abs(edge - mean))
        return is_threat

    def _excess(self, corrected: np.ndarray) -> float:
        """The logarithms of the factors by which the residuals may still have to fall, in sum."""
        review = self._review
        return float(np.log(2 * review.residuals[corrected] / review.blurs[corrected]).sum())

    def _is_slow(self, corrected: np.ndarray) -> bool:
        record, review = self._state.record, self._review
        if record.norm == 0 or record.audits >= _MOST_AUDITS or record.finds > self.width:
            return True
        if not corrected.size:
            return False
        if record.passes == 1:  # The start is worthless if it is hardly better than a random one.
            heights = np.abs(review.pairs.values[: self.wanted] - record.mean)
            ends = (review.residuals[: self.wanted] - heights).reshape(-1, 1 + self._is_both)
            return bool(np.median(ends, axis=0).max() > 0)
        if len(record.excesses) < _RECENT_PASSES:
            return False
        excess = self._excess(corrected)
        pace = (max(record.excesses[-_RECENT_PASSES:]) - excess) / _RECENT_PASSES
        return pace * _MOST_PASSES_AHEAD < excess

    def _correct(self, corrected: np.ndarray, room: int) -> None:
        state, subspace, review = self._state, self._state.subspace, self._review
        threats = self._threats()
        if corrected.size:
            state.record.excesses.append(self._excess(corrected))
            if not state.searches:
                rivals = np.flatnonzero(threats & (review.residuals > review.blurs))
                corrected = np.union1d(corrected, rivals)
        del state.found[room:]
        corrected = corrected[: min(room, self.width) - len(state.found)]
        added, pairs = len(corrected) + len(state.found), review.pairs
        if len(subspace.basis) + added > self._capacity:
            state.searches.clear()
            subspace.shrink(self._capacity - added)
            pairs = subspace.pairs()
        # A search that begins too early would have to begin again.
        is_ripe = not threats.any() and len(subspace.basis) + 1.5 * added <= self._capacity
        if (is_ripe or not added) and not state.found:
            for side in self._open_sides():
                if all(search.side != side for search in state.searches):
                    search = Search.begin(subspace, pairs, side, self._edge(side), self._draw())
                    state.searches.append(search)
        for i in corrected:
            subspace.append(subspace.residual(pairs.values[i], pairs.coordinates[i]), self._draw)
        while state.found:
            subspace.append(state.found.pop(), self._draw)
        self._cheap_pass()

    def _cheap_pass(self) -> None:
        """Multiply the rows that have no product yet, and the searches' directions."""
        state, subspace, record = self._state, self._state.subspace, self._state.record
        new = range(len(subspace.products), len(subspace.basis))
        if not by_batch.keeps_order(self.A):
            subspace.by_batch = None
        is_followed = subspace.by_batch is not None
        requests = [(subspace.basis[i], subspace.basis[: (i + 1) * is_followed]) for i in new]
        products, seen = self._pass(self.A, requests + [(x.direction, []) for x in state.searches])
        if new:
            subspace.enter(dict(zip(new, products, strict=False)))
            if subspace.by_batch is not None and by_batch.keeps_order(self.A):
                subspace.by_batch = np.pad(subspace.by_batch, ((0, 0), *[(0, len(new))] * 2))
                for i, column in zip(new, seen, strict=False):
                    subspace.by_batch[:, i, : i + 1] = subspace.by_batch[:, : i + 1, i] = column
            else:
                subspace.by_batch = None
            self._review = self._reviewed()
        searches, state.searches = state.searches, []
        for search, product in zip(searches, products[len(new) :], strict=True):
            if not search.advance(subspace, product):
                state.found.append(search.direction)
                record.finds, record.excesses = record.finds + 1, []
            elif search.is_clear(self._space.size):
                record.cleared.append(search.side)
            else:
                state.searches.append(search)

    def _audit(self, audited: np.ndarray) -> None:
        """Make the pairs the rows of the basis, and give these ones true products."""
        state, subspace, record = self._state, self._state.subspace, self._state.record
        assert self._exact is not None
        state.searches.clear()
        if len(subspace.basis) > (most := 2 * self._capacity // 3):  # For a while there are two.
            subspace.shrink(most)
        subspace.change_basis(subspace.pairs().coordinates)
        for i in audited:
            subspace.products[i] = ()
        requests = [(subspace.basis[i], [subspace.basis[i]]) for i in audited]
        products, seen = self._pass(self._exact, requests)
        subspace.enter(dict(zip(audited, products, strict=True)), is_exact=True)
        earlier = [] if subspace.landmarks is None else [subspace.landmarks]
        subspace.landmarks = np.concatenate([*earlier, np.eye(len(subspace.basis))[audited]])
        self._audited_stderr += data_spread.stderr(np.hstack(seen), self._weights).tolist()
        record.audits, record.excesses = record.audits + 1, []
        # The other rows would bring the errors of cheap products back in.
        alone = self._reviewed(self.wanted)
        if not self._open_sides() and (alone.bounds <= alone.targets).all():
            subspace.change_basis(np.eye(self.wanted, len(subspace.basis)))
        self._review = self._reviewed()

    def _pass(
        self, A: Operator, requests: list[tuple[Vector, list[Vector]]]
    ) -> tuple[list[Vector], list[np.ndarray]]:
        """For each (vector, others), its product, and by batch the others' overlaps with that."""

        def add(totals: list[Vector], term: Term) -> tuple[list[Vector], object]:
            seen = []
            for i, (vector, others) in enumerate(requests):
                product = term.multiply(vector, False)
                seen.append(rows.queued_overlaps(others, product))
                totals[i] = add_weighted(totals[i], term.weight, product)
                del product  # or it would still be held while the next is made
            return totals, (term.weight, seen)

        totals = [zero_vector(self._space) for _ in requests]
        totals, (weights, seen) = by_batch.fold(A, add, totals)
        record, self._weights = self._state.record, processes.to_host(weights)
        record.products, record.passes = record.products + len(requests), record.passes + 1
        record.data_stderr = [math.nan] * self.wanted
        if self.watch.bar is not None:
            self.watch.bar.show(math.ceil(record.products))
        if not all(math.isfinite(rows.normalized(total)[1]) for total in totals):
            raise _NonFinite
        pairs = zip(seen, requests, strict=True)
        return totals, [rows.fetched(x, len(others)) for x, (_, others) in pairs if others]

    def _note_data_stderr(self) -> None:
        """As far as the passes have shown it."""
        subspace, best = self._state.subspace, self._review.pairs.coordinates[: self.wanted]
        if subspace.by_batch is not None and by_batch.keeps_order(self.A):
            values = np.sum(best @ subspace.by_batch * best, axis=-1)
            self._state.record.data_stderr = data_spread.stderr(values, self._weights).tolist()
        elif subspace.landmarks is not None:
            for i, cosines in enumerate(np.abs(best @ subspace.landmarks.T)):
                if cosines.max() >= _SAME_DIRECTION:
                    self._state.record.data_stderr[i] = self._audited_stderr[cosines.argmax()]

    def _handover(self, given: Vector | None) -> Handover:
        # Unequal weights, as for a warm start.
        weights = np.linspace(1, 2, self.wanted) @ self._review.pairs.coordinates[: self.wanted]
        mixture = blocks.stacked([self._state.subspace.vector(weights)])
        record = self._state.record
        del self._state  # Lanczos needs its memory.
        return Handover(mixture if record.passes > 1 else given, math.ceil(record.products))

    def _outcome(self, status: Status) -> Eigenpairs:
        review, subspace, record = self._review, self._state.subspace, self._state.record
        values = review.pairs.values[: self.wanted]
        order = np.argsort({"smallest": values, "magnitude": -abs(values)}.get(self.which, -values))
        subspace.products.clear()
        found = [subspace.vector(review.pairs.coordinates[i]) for i in order]
        subspace.basis.clear()
        residuals = np.maximum(review.bounds, float(self._options.eps) * record.norm)
        columns = values, residuals, residuals <= review.targets, np.array(record.data_stderr)
        return self._packed(status, found, *(column[order] for column in columns))

    def _failed(self) -> Eigenpairs:
        self._state.subspace = Subspace(self._space, self.which)
        unknown = np.full(self.wanted, np.nan)
        found = [rows.combine(self._space, [np.nan], [self._draw()])] * self.wanted
        return self._packed(Status.NON_FINITE, found, unknown, unknown, unknown == 0, unknown)

    def _packed(self, status: Status, found: list[Vector], *columns: np.ndarray) -> Eigenpairs:
        values, residuals, converged, stderr = (
            x if x.dtype == bool else x.astype(self._space.dtype) for x in columns
        )
        products = np.int32(math.ceil(self._state.record.products))
        ending = np.int32(status), np.bool_(status == Status.CONVERGED), products
        entries = values, residuals, converged, blocks.stacked(found), *ending, stderr
        return Eigenpairs(*arguments.on_device(entries, self._space))


class _NonFinite(Exception):
    """A product held NaN or infinity."""
