"""The record of what the compiler chose for an operator, and why."""

from dataclasses import dataclass, field, replace
from functools import cached_property

from hvp._compiler.options import MemoryPlan
from hvp._compiler.plan.memory import show_bytes

_MEANING = {
    "keep": "the linearization is kept whole",
    "lean": "only the results of convolutions, matmuls and loops are kept",
    "recompute": "the linearization is computed again in each product",
}


@dataclass(frozen=True, repr=False)
class Plan:
    device: str
    mode: str
    precision: str | None
    arithmetic: str  # of the matmuls in one product
    eps: float
    rewrites: tuple[str, ...]
    memory: MemoryPlan
    residual_bytes: int
    peak_bytes: int  # estimated, with the parameters and data, while building or multiplying
    spare_bytes: int  # what the limit leaves during a product
    memory_limit: int
    block_size: int
    overlaps_kernels: bool  # faster on small networks, but takes more memory
    notes: tuple[str, ...] = field(compare=False)  # or a measured error would make jit trace again
    callbacks: tuple[str, ...] = ()  # the kinds of host callback in the loss
    has_long_products: bool = False  # solvers then share one compiled product
    adds_in_place: bool = False  # `spare_bytes` then counts neither the vector nor its product
    optional_bytes: int = 0  # of the residuals, which go if a solver cannot do without the room

    @cached_property
    def of_program(self) -> "Plan":
        """Without what a memory limit changes while the program stays the same."""
        return replace(self, peak_bytes=0, spare_bytes=0, memory_limit=0, notes=())

    def in_float16(self, more_bytes: int, eps: float) -> "Plan":
        """With a float16 copy of the residuals beside them."""
        return replace(
            self,
            precision="fast",
            arithmetic="scaled float16",
            eps=max(self.eps, eps),
            residual_bytes=self.residual_bytes + more_bytes,
            peak_bytes=self.peak_bytes + more_bytes,
            spare_bytes=self.spare_bytes - more_bytes,
            optional_bytes=more_bytes,
            block_size=1,  # A block would be multiplied under a trace.
        )

    def without_float16(self) -> "Plan":
        """Its `eps` stays, for the products that a solver already has."""
        return replace(
            self,
            precision="mixed",
            arithmetic="TF32",
            residual_bytes=self.residual_bytes - self.optional_bytes,
            peak_bytes=self.peak_bytes - self.optional_bytes,
            spare_bytes=self.spare_bytes + self.optional_bytes,
            optional_bytes=0,
            notes=(*self.notes, "float16 was given up, since a solver needed its memory"),
        )

    def __repr__(self) -> str:
        peak, limit = show_bytes(self.peak_bytes), show_bytes(self.memory_limit)
        rows = [
            ("mode", f"{self.mode} on the {self.device.upper()}"),
            ("precision", f"{self.precision!r}: products in {self.arithmetic}, eps {self.eps:.0e}"),
            ("memory", f"{self.memory}: {_MEANING[self.memory]}"),
            ("", f"{show_bytes(self.residual_bytes)} kept, about {peak} at the peak, of {limit}"),
            ("blocks", f"{self.block_size} at a time"),
            *(("rewrite", text) for text in self.rewrites),
            *(("note", text) for text in self.notes),
        ]
        return "\n".join(f"{label:<10}{text}" for label, text in rows)
