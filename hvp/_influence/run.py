"""The order of the work, and its checkpoints.

Test examples are solved a block at a time. Their solutions wait until there are enough for a pass
over the training examples.
"""

import contextlib
import functools
import itertools
from collections.abc import Collection, Hashable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import numpy as np

from hvp._influence.order import Ordered
from hvp._influence.scoring import Scorer, Scores, Tally
from hvp._influence.solving import Solved, System, joined
from hvp._operators.interface import space_of
from hvp._params import vectors
from hvp._params.layout import Layout
from hvp._params.space import Space, Vector, jit_on_mesh
from hvp._problems.batches.batch import leaf_signature
from hvp._problems.batches.examples import Dataset, Examples, Stretch
from hvp._problems.protocol import Gradients
from hvp._results.checkpoints import Checkpoint, Contents, Identity
from hvp._runtime import processes
from hvp._runtime.caches import jit
from hvp._runtime.noise import BFLOAT16_NOISE
from hvp._runtime.xla import is_top_level
from hvp._solvers.core import arguments, identity, stored_format
from hvp._solvers.core.watch import Watch

Rows = tuple[Solved, Scores | None]  # there are no scores to gather for self-influence

_WIDE = "w"  # It ends the name of a part whose gradients are widened.
_MOST_STORED_LOSSES = 1024  # More are added up in so many sums.


@dataclass(frozen=True)
class _Standing:
    """Replaced whole, so that an interruption never finds it half changed."""

    tally: Tally  # of the waiting solutions
    finished: list[Rows] = field(default_factory=list)
    waiting: list[Solved] = field(default_factory=list)
    solved: int = 0


class Run:
    """Without `test`, each training example is scored against itself alone."""

    def __init__(
        self,
        system: System,
        scorer: Scorer,
        test: Ordered | None,
        block_size: int | None,
        keeps_solutions: bool,
        watch: Watch,
    ) -> None:
        self._system, self._scorer, self._keeps_solutions = system, scorer, keeps_solutions
        self._test, self._is_self = test or scorer.train, test is None
        self._width, self._pass_width = system.widths(block_size)
        self._bar, self._checkpoint = watch
        self._now = _Standing(self._new_tally())
        self._work = 0  # products and examples, by which the saves are spaced

    def to_the_end(self) -> Rows:
        with contextlib.closing(self._scorer), self._resumable():
            for group in self._groups():
                waiting = sum(len(part.status) for part in self._now.waiting)
                if self._now.tally.seen or waiting + sum(map(len, group)) > self._pass_width:
                    self._score_waiting()
                self._take(group)
            self._score_waiting()
        return joined(self._now.finished)

    def _new_tally(self) -> Tally:
        return Tally(self._scorer.space, self._scorer.top)

    def _groups(self) -> Iterator[list[Stretch]]:
        """What is solved together: one stretch, or whole batches that can share their passes."""
        group: list[Stretch] = []
        for stretch in self._test.stretches(self._width, 1, self._now.solved):
            may_join = self._system.shares_passes and len(stretch) == len(stretch.examples)
            if group and not (may_join and sum(map(len, group)) + len(stretch) <= self._width):
                yield group
                group = []
            if may_join:  # It is copied, since a loader may use its arrays again.
                group.append(replace(stretch, examples=stretch.examples.first(len(stretch))))
            else:
                yield [stretch]
        if group:
            yield group

    def _take(self, group: list[Stretch]) -> None:
        scorer, count, checkpoint = self._scorer, sum(map(len, group)), self._checkpoint
        with self._test.batches.explaining():
            programs = [scorer.test_gradients.gradients(x.examples, x.size) for x in group]
        name = "+".join(map(str, [self._now.solved, *(x.size for x in group)]))
        part = checkpoint and checkpoint.part(name + _WIDE if scorer.gradients.widens else name)

        def solve(first: list[jax.Array]) -> Solved:
            chunks: list[list[Any]] = [first, *(x.examples.arrays for x in group[1:])]
            gradients = joined([tuple(f(*x)) for f, x in zip(programs, chunks, strict=True)])
            solved = self._system.solve(gradients, Watch(self._bar, part))
            if not (self._is_self and (scorer.has_test_losses or scorer.gradients.has_tokens)):
                return solved
            cut = _split_rows(solved.solutions, tuple(x.size for x in group))
            own = map(scorer.own_overlaps, (x.examples for x in group), chunks, cut)
            return solved._replace(own_overlaps=joined(list(own)))

        now = replace(self._now, solved=self._now.solved + count)
        if self._is_self or not is_top_level():
            rows = group[0].map(lambda arrays: self._rows(solve(arrays), self._new_tally()))
            self._now, solved = replace(now, finished=[*now.finished, rows]), rows[0]
            self._scorer.show(count, solved.status)
        else:
            solved = group[0].map(solve)
            self._now = replace(now, waiting=[*now.waiting, solved])
        if part is not None:
            self._count(int(arguments.fetch(solved.products)[0]) + count, part.saved_at > 0)

    def _score_waiting(self) -> None:
        if self._now.waiting:
            now = self._now = replace(self._now, waiting=[joined(self._now.waiting)])
            rows = self._rows(now.waiting[0], now.tally)
            self._now = _Standing(self._new_tally(), [*now.finished, rows], [], now.solved)
            self._count(1)

    def _rows(self, solved: Solved, tally: Tally) -> Rows:
        scores, every = None, self._checkpoint.every if self._checkpoint else None
        if not self._is_self:
            scores = self._scorer.score(solved.solutions, tally, self._count, every)
        return solved if self._keeps_solutions else solved._replace(solutions=()), scores

    def _count(self, work: int, must_save: bool = False) -> None:
        self._work += work
        if self._checkpoint and (must_save or self._checkpoint.is_due(self._work + 1)):
            self._save(self._checkpoint)
            self._checkpoint.drop_parts()

    @contextlib.contextmanager
    def _resumable(self) -> Iterator[None]:
        if (checkpoint := self._checkpoint) is None:
            yield
            return
        with checkpoint.claimed():
            self._resume(checkpoint)
            try:
                yield
            except BaseException:
                if not self._scorer.space.is_global:  # or the other processes would never join in
                    with contextlib.suppress(Exception):
                        self._save(checkpoint)
                raise
            self._save(checkpoint)
            checkpoint.drop_parts()

    def _save(self, checkpoint: Checkpoint) -> None:
        if self._work <= checkpoint.saved_at:
            return
        now = self._now
        state = {
            "finished": joined(now.finished) if now.finished else None,
            "waiting": joined(now.waiting) if now.waiting else None,
            "tally": now.tally.settled(),
        }
        checkpoint.identity["standing"] = {
            "solved": now.solved,
            "scored": now.tally.merged,
            "arrays": {
                name: [[leaf.shape, leaf.dtype.name] for leaf in jax.tree.leaves(tree)]
                for name, tree in state.items()
            },
        }
        checkpoint.save(self._work, state)

    def _resume(self, checkpoint: Checkpoint) -> None:
        saved, scorer = checkpoint.read_identity(), self._scorer
        # A run that began with 16-bit gradients goes on with them, even if it has only a part.
        is_wide = all(name.endswith(_WIDE) for name in checkpoint.names_of_parts())
        widens = is_wide if saved is None else saved.get("widens", False)
        scorer.gradients.widens = scorer.test_gradients.widens = widens
        checkpoint.identity = self._identity() | {"widens": widens}
        if scorer.test_gradients.is_narrow and not widens:
            checkpoint.noise = BFLOAT16_NOISE  # XLA leaves out some roundings, not always the same.
        if saved is None:
            return
        saved = migrated(saved, self._scorer.train, None if self._is_self else self._test)
        identity.resume(checkpoint, saved, self._system.A)
        standing = saved["standing"]
        cut = self._saved_cut(standing["arrays"], checkpoint.saved_apart)
        types = self._types(standing["arrays"], len(cut.piece_shapes))
        state = stored_format.read_as_cut(checkpoint.restore, cut, self._scorer.space, types)
        tally = Tally(self._scorer.space, self._scorer.top, state["tally"], standing["scored"])
        finished, waiting = ([state[x]] if state[x] else [] for x in ("finished", "waiting"))
        self._now = _Standing(tally, finished, waiting, standing["solved"])
        self._work = checkpoint.saved_at

    def _identity(self) -> Identity:
        system, scorer = self._system, self._scorer
        first = self._test.first.first(1)
        gradient = tuple(scorer.test_gradients.gradients(first, 1)(*first.arrays))
        plain = {
            "top": scorer.top,
            "keep_solutions": self._keeps_solutions,
            # Under their own names these two might be raised, which finished solves would ignore.
            "each solve's max_products": system.max_products,
            "each solve's tol": float(arguments.fetch(system.tol)[0]),
            "test": "self" if self._is_self else None,
            "test_losses": "given" if scorer.has_test_losses else None,
            "having a score for each token": scorer.gradients.has_tokens or None,
        }
        inputs = {
            "damping": system.shift,
            "preconditioner": system.preconditioner,
            "the gradient of losses": space_of(system.A).convert(
                vectors.only_row(gradient), scorer.space
            ),
        }
        contents = {"losses on train": [self._contents(scorer.train, scorer.gradients)]}
        if scorer.has_test_losses or not self._is_self:
            name = "test_losses" if scorer.has_test_losses else "losses"
            contents[f"{name} on test"] = [self._contents(self._test, scorer.test_gradients)]
        return identity.of_run("influence", system.damped, plain, inputs, contents)

    def _contents(self, examples: Ordered, gradients: Gradients) -> Contents:
        """With the losses, which show a change where the traces cannot be compared."""
        losses = self._scorer.losses_of(examples, gradients, _block_of_zeros(self._scorer.space, 1))
        sums = np.bincount(np.arange(len(losses)) % _MOST_STORED_LOSSES, losses)
        return examples.contents(gradients) | {"losses": sums.tolist()}

    def _saved_cut(self, arrays: dict[str, list[Any]], apart: list[int]) -> Space:
        """How the saved solutions are stored. `apart` is of A, which may not know the leaves."""
        space = self._scorer.space
        if space_of(self._system.A).segments == space.segments:
            return space.with_apart(apart)
        shapes = {tuple(shape[1:]) for kinds in arrays.values() for shape, _ in kinds}
        choose = functools.partial(Layout.choose, space.segments, space.layout.mesh)
        cuts = (space.with_apart(choose(space.layout.shardings, x).apart) for x in (False, True))
        return next((cut for cut in cuts if shapes.issuperset(cut.piece_shapes)), space)

    def _types(self, arrays: dict[str, list[Any]], saved_pieces: int) -> dict[str, Any]:
        """Of a saved state. Solutions are sharded as a block is, and the rest like a scalar."""
        space = self._scorer.space
        whole: Any = arguments.on_device(np.int32(0), space).sharding
        pieces: Any = (whole,) * saved_pieces
        row = _block_of_zeros(space, 1)
        solved = functools.partial(Solved, whole, whole, whole, whole, own_overlaps=whole)
        scores = Scores(whole, None if self._scorer.top is None else whole, whole, whole)
        kept = solved(pieces if self._keeps_solutions else ()), None if self._is_self else scores
        shardings = {"finished": kept, "waiting": solved(pieces), "tally": scores}

        def as_now(node: Any) -> Any:
            if not (isinstance(node, Solved) and node.solutions):
                return node
            rows = node.solutions[0].shape[0]
            kinds = (
                jax.ShapeDtypeStruct((rows, *x.shape[1:]), x.dtype, sharding=x.sharding)
                for x in row
            )
            return node._replace(solutions=tuple(kinds))  # type: ignore[arg-type]

        def types(name: str) -> Any:
            leaves, structure = jax.tree.flatten(shardings[name])
            pairs = zip(arrays[name], leaves, strict=True)
            structs = [jax.ShapeDtypeStruct(*kind, sharding=x) for kind, x in pairs]
            found = jax.tree.unflatten(structure, structs)
            return jax.tree.map(as_now, found, is_leaf=lambda node: isinstance(node, Solved))

        return {name: types(name) if arrays[name] else None for name in shardings}


_block_of_zeros = jit_on_mesh(vectors.zeros, (0, 1))


def _split_rows(block: Vector, sizes: tuple[int, ...]) -> list[Vector]:
    return [block] if len(sizes) == 1 else list(zip(*_split_each(block, sizes), strict=True))


_split_each = jit(lambda block, sizes: [jax.lax.split(x, sizes) for x in block], static_argnums=1)


def migrated(saved: Identity, train: Dataset, test: Dataset | None) -> Identity:
    """Without the CRCs that these examples have. Any that is left is a difference."""
    options = dict(saved["options"])
    if options.get("the checksum of test") == "self":
        options["test"] = options.pop("the checksum of test")
    for name, dataset in (("the checksum of train", train), ("the checksum of test", test)):
        if name in options and dataset is not None and options[name] in _checksums(dataset):
            del options[name]
    return saved | {"options": options}


def _checksums(dataset: Dataset) -> Iterator[int]:
    """An integer that varied counted as an array too, unless the losses needed it to be static."""
    varying: set[int] = set()
    yield processes.checksum(_arrays(dataset, (), varying))
    for count in range(len(varying), 0, -1):
        for counted in itertools.combinations(varying, count):
            yield processes.checksum(_arrays(dataset, counted, set()))


def _arrays(dataset: Dataset, counted: Collection[int], varying: set[int]) -> Iterator[Any]:
    """It adds to `varying` the places of the integers that have differed within a form of batch."""
    values: dict[Hashable, set[int]] = {}
    for batch in dataset.batches:
        examples, form = Examples.of(batch), (batch.structure, *map(leaf_signature, batch.arrays))
        yield from examples.arrays
        for place, leaf in enumerate(batch.leaves):
            if type(leaf) in (int, np.int32, np.int64) and abs(int(leaf)) < 2**31:
                seen = values.setdefault((form, place), set())
                seen.add(int(leaf))
                varying.update([place] if len(seen) > 1 else [])
                if len(seen) > 1 and place in counted:
                    yield np.full(len(examples), leaf, jax.dtypes.canonicalize_dtype(int))
