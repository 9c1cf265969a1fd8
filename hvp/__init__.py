"""Hessian-vector products of neural networks, and the solvers that run on them."""

from hvp._check.check import check
from hvp._check.findings import CheckReport
from hvp._check.gpu_only import gpu_only
from hvp._estimators.density import DensityResult, density
from hvp._estimators.diagonal import DiagonalResult, diagonal
from hvp._estimators.logdet import LogdetResult, logdet
from hvp._estimators.trace import TraceResult, trace
from hvp._influence.influence import InfluenceResult, influence
from hvp._operators.base import LinearMap, Operator
from hvp._operators.curvature import EmpiricalFisher, GaussNewton, Hessian
from hvp._operators.jacobian import Jacobian
from hvp._operators.kronecker.kfac import KFAC
from hvp._operators.product import hvp
from hvp._operators.wrapped import as_operator
from hvp._results.base import load
from hvp._results.status import ConvergenceWarning, Status
from hvp._runtime.caches import clear_caches
from hvp._solvers.cg import cg
from hvp._solvers.eigsh import EigshResult, eigsh
from hvp._solvers.funm import FunmResult, funm
from hvp._solvers.lanczos import LanczosResult, lanczos
from hvp._solvers.linear import SolveResult
from hvp._solvers.minres import minres
from hvp._solvers.nystrom import nystrom
from hvp._training.newton_cg import NewtonCGState, newton_cg
from hvp._training.sharpness import SharpnessState, track_sharpness
from hvp._training.tracker import SharpnessTracker
from hvp._training.trainer import sharpness_callback

__all__ = [
    "KFAC",
    "CheckReport",
    "ConvergenceWarning",
    "DensityResult",
    "DiagonalResult",
    "EigshResult",
    "EmpiricalFisher",
    "FunmResult",
    "GaussNewton",
    "Hessian",
    "InfluenceResult",
    "Jacobian",
    "LanczosResult",
    "LinearMap",
    "LogdetResult",
    "NewtonCGState",
    "Operator",
    "SharpnessState",
    "SharpnessTracker",
    "SolveResult",
    "Status",
    "TraceResult",
    "as_operator",
    "cg",
    "check",
    "clear_caches",
    "density",
    "diagonal",
    "eigsh",
    "funm",
    "gpu_only",
    "hvp",
    "influence",
    "lanczos",
    "load",
    "logdet",
    "minres",
    "newton_cg",
    "nystrom",
    "sharpness_callback",
    "trace",
    "track_sharpness",
]
