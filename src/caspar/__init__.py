"""Caspar: write a model as Python mathematics, and solve it with generated C or CUDA."""

__version__ = "0.1.0"

from caspar import formats, logs
from caspar.api.compiled_function import Function, function
from caspar.api.evaluation import evaluate
from caspar.api.problem import OptimizationProblem, Problem
from caspar.api.result import Result, Status, Step
from caspar.api.simplification import simplify
from caspar.api.solver import Solver
from caspar.api.structure import sparsity
from caspar.errors import (
    CasparError,
    CasparWarning,
    CompileError,
    DeviceError,
    FormatError,
    ModelError,
    SymbolicValueError,
)
from caspar.model.elementwise import (
    Piecewise,
    abs,
    acos,
    acosh,
    asin,
    asinh,
    atan,
    atan2,
    atanh,
    ceil,
    clip,
    cos,
    cosh,
    erf,
    exp,
    expm1,
    floor,
    hypot,
    log,
    log1p,
    log10,
    maximum,
    minimum,
    round,
    sign,
    sin,
    sinh,
    sqrt,
    tan,
    tanh,
    where,
)
from caspar.model.expr import Expr, asexpr
from caspar.model.geometry import SE2, SE3, SO2, SO3, Sim3
from caspar.model.linalg import cholesky, det, inv, linsolve, logdet
from caspar.model.losses import Cauchy, Huber, SoftL1, Tukey, least_squares
from caspar.model.products import cross, diag, dot, eye, matmul, outer, trace
from caspar.model.reductions import Product, Sum, logsumexp, norm, segment_sum, softmax
from caspar.model.shaping import concatenate, diff, stack, transpose
from caspar.model.symbols import Manifold, Parameter, Symbol
from caspar.model.vectorize import vmap

logs.configure_logging()
