"""What a caller asks of the compiler."""

import enum
from dataclasses import dataclass
from typing import Literal

Precision = Literal["highest", "mixed", "fast"] | None
MemoryPlan = Literal["keep", "lean", "recompute"]
Method = Literal["autodiff", "finite_difference", "pytorch"]


class Curvature(enum.Enum):
    HESSIAN = "Hessian"
    GAUSS_NEWTON = "GaussNewton"
    EMPIRICAL_FISHER = "EmpiricalFisher"
    JACOBIAN = "Jacobian"  # as the symmetric [[0, Jᵀ], [J, 0]], on the parameters and the outputs


@dataclass(frozen=True)
class Batching:
    """For an operator over batches, whose first argument is the batch."""

    copies: float = 1  # of this batch, and of its residuals, that all the batches amount to
    is_streamed: bool = False  # nothing is kept, and each product gives the value again
    is_repeated: bool = True  # every product sees these very arrays, as float16's scales require


@dataclass(frozen=True)
class Options:
    curvature: Curvature
    precision: Precision
    memory_limit: int | None
    has_aux: bool
    method: Method = "autodiff"
    batching: Batching = Batching()
