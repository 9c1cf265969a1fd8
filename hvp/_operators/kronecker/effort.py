"""How many backward passes a batch gets. Little data has no average to hide their noise in."""

import math
from typing import NamedTuple

MANY_ROWS = 2000  # of outputs in all the data, over which one sample each averages out
LEAST_WORK = 2**20  # multiplications that take as long as a pass that does nothing

_SPARE_WORK = 2**33  # multiplications, which take about as long as compiling
_ALWAYS_EXACT_OUTPUTS = 16
_USUAL_PADDING = 4  # rows for each that has curvature
_MOST_COSTLY_SAMPLES, _MOST_CHEAP_DRAWS = 64, 2**15
_WHOLE_BATCH_DRAWS, _MOST_COSTLY_GROUPS = 256, 16


class Extent(NamedTuple):
    """The size of the data, or of as much of it as has been read."""

    rows: int = 0
    work: int = 0  # the multiplications in one pass
    batches: int = 0
    is_whole: bool = False

    def plus(self, rows: int, work: int, curved: float = 1.0) -> "Extent":
        """With one more batch. Its rows count for less if hardly any of them have curvature."""
        rows = min(rows, math.ceil(_USUAL_PADDING * curved * rows))
        return Extent(self.rows + rows, self.work + work, self.batches + 1)

    @property
    def is_few(self) -> bool:
        return self.rows < MANY_ROWS

    @property
    def _cheap_passes(self) -> int:
        return _SPARE_WORK // self.work if self.is_whole else 0

    def samples(self, is_coupled: bool) -> int:
        """A criterion that couples the examples gets one draw from a whole batch."""
        least = max(self._draws(1), _MOST_COSTLY_GROUPS) if is_coupled else 1
        if not self.is_few:
            return least
        rows = max(self.rows, 1)
        # A power of two changes seldom while more rows are read, and each change compiles.
        needed = min(1 << math.ceil(math.log2(MANY_ROWS / rows)), _MOST_COSTLY_SAMPLES)
        wanted = _MOST_CHEAP_DRAWS // (self.batches if is_coupled else rows)
        return max(least, needed, min(self._cheap_passes, wanted))

    def affords_exact(self, examples: int, outputs: int) -> bool:
        """Whether an example's curvature can be diagonalized, and each output have a pass."""
        if outputs <= _ALWAYS_EXACT_OUTPUTS:
            return True
        passes = max(self.samples(is_coupled=False), self._cheap_passes)
        diagonalizing = self.batches * examples * outputs**3
        return self.is_few and outputs <= passes and diagonalizing <= _SPARE_WORK

    def groups(self, examples: int, passes: int, has_rough: bool) -> int:
        """Of examples, each with that many passes, where one pass cannot tell them apart."""
        found = max(self._draws(passes), self._cheap_passes // passes if self.is_few else 1)
        is_costly = passes > _ALWAYS_EXACT_OUTPUTS
        return min(examples, max(found, _MOST_COSTLY_GROUPS if has_rough and not is_costly else 1))

    def _draws(self, passes: int) -> int:
        """How often to repeat a batch's passes, if each gives one draw of the whole batch."""
        needed = math.ceil(_WHOLE_BATCH_DRAWS / (passes * self.batches))
        return min(needed, max(self._cheap_passes // passes, _MOST_COSTLY_GROUPS))
