"""What a pass may know beside its graph, and where it leaves what it finds."""

import collections
import contextlib
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from hvp._compiler.config import Target
from hvp._compiler.ir.graph import Graph
from hvp._compiler.options import MemoryPlan, Precision

_BLOCKS_IN_LIMIT = 64


@dataclass
class Findings:
    notes: dict[tuple[str, Hashable], None] = field(default_factory=dict)  # each with its place
    noise: float = 0.0  # of a product
    holds_large_matrices: bool = False  # which `saves_memory` would avoid
    stacks_weights: bool = False  # which copies them
    called_blocks: frozenset[int] = frozenset()  # the lengths of the runs that the host will queue
    trial: tuple[Graph, Any] | None = None  # for float16: what measures tensors, and their Scaling

    def copy(self) -> "Findings":
        return replace(self, notes=dict(self.notes))

    @property
    def lines(self) -> tuple[str, ...]:
        counts = collections.Counter(text for text, _ in self.notes)
        return tuple(text if n == 1 else f"{text} (×{n})" for text, n in counts.items())


@dataclass(frozen=True)
class Context:
    target: Target
    precision: Precision = None
    memory: MemoryPlan | None = None  # None for one product by itself
    saves_memory: bool = False  # by computing scores and logits in blocks, though that is slower
    is_ordered: bool = False  # whether XLA must keep to the order of the matmuls
    is_queued: bool = False  # whether the host calls the programs, outside any trace
    is_patient: bool = False  # so that a faster product beats a shorter wait
    is_short_of_memory: bool = False  # for one batch, so that a smaller plan beats a faster one
    widens: bool = True  # whether bfloat16 is computed in float32
    weights: frozenset[int] = frozenset()  # the arguments that are widened even if they are fixed
    widens_tables: bool = False  # whether data are too, where they only go to those
    recomputed_share: float = 0.0  # of the blocks that the host queues
    findings: Findings = field(default_factory=Findings)

    @property
    def is_kept(self) -> bool:
        """Whether one linearization will serve many products."""
        return self.memory in ("keep", "lean")

    @property
    def may_narrow(self) -> bool:
        """Whether products may run in float16."""
        return self.precision in ("fast", "auto")

    @property
    def is_gpu(self) -> bool:
        return self.target.platform == "gpu"

    @property
    def softmax_block_bytes(self) -> int:
        return min(self.target.tuned.softmax_block_bytes, self.target.memory // _BLOCKS_IN_LIMIT)

    def note(self, text: str, place: Hashable = None) -> None:
        """Adds a line to the plan. A place counts once, though JAX may trace a body twice."""
        self.findings.notes[text, place] = None

    @contextlib.contextmanager
    def optional(self, subject: str, place: Hashable = None) -> Iterator[None]:
        """All failures of passes end here. The graph is right without what failed."""
        try:
            yield
        except Exception as error:
            if self.target.config.is_strict:
                error.add_note(f"This was raised in rewriting {subject}, and HVP_STRICT is set.")
                raise
            cause = type(error).__name__
            self.note(f"{subject} left to JAX, because rewriting it raised {cause}", place)
