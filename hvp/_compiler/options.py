"""What a caller asks of the compiler."""

import enum
from dataclasses import dataclass
from typing import Literal

Precision = Literal["auto", "highest", "mixed", "fast"] | None
MemoryPlan = Literal["keep", "lean", "recompute"]
Method = Literal["autodiff", "finite_difference", "pytorch"]


class Curvature(enum.Enum):
    HESSIAN = "Hessian"
    GAUSS_NEWTON = "GaussNewton"
    EMPIRICAL_FISHER = "EmpiricalFisher"
    JACOBIAN = "Jacobian"  # as the symmetric [[0, Jᵀ], [J, 0]], on the parameters and the outputs


@dataclass(frozen=True)
class Options:
    curvature: Curvature
    precision: Precision
    memory_limit: int | None
    has_aux: bool
    method: Method = "autodiff"
    # Over batches, the first argument is one, and the device holds as much as so many of them.
    batches_held: float | None = None
    widens: bool = True  # whether bfloat16 is computed in float32
