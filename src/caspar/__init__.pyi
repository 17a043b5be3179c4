# The public names. `__init__.py` reads this list too. `x as x` tells type checkers that a name is public.

from caspar import formats as formats, plots as plots, profiler as profiler, runtime as runtime
from caspar.analysis.simplification import simplify as simplify
from caspar.analysis.sparsity import sparsity as sparsity
from caspar.analysis.verifier import Verifier as Verifier
from caspar.api.batch_result import BatchResult as BatchResult
from caspar.api.function import Function as Function, function as function
from caspar.api.problem import (
    ConstraintAnalyzer as ConstraintAnalyzer,
    OptimizationProblem as OptimizationProblem,
    Problem as Problem,
)
from caspar.api.result import Result as Result, Step as Step
from caspar.api.saved import load as load
from caspar.api.solver import Solver as Solver
from caspar.api.warm_start import WarmStart as WarmStart
from caspar.compiler.custom import CustomKernel as CustomKernel
from caspar.compiler.lower.values import evaluate as evaluate
from caspar.errors import (
    CasparError as CasparError,
    CasparWarning as CasparWarning,
    CompileError as CompileError,
    DeviceError as DeviceError,
    FormatError as FormatError,
    ModelError as ModelError,
    SymbolicValueError as SymbolicValueError,
)
from caspar.execution.outcome import Status as Status
from caspar.interop.kernels.intrinsics import (
    atomic_add as atomic_add,
    atomic_max as atomic_max,
    atomic_min as atomic_min,
    tid as tid,
    tile_load as tile_load,
    tile_matmul as tile_matmul,
    tile_store as tile_store,
    tile_sum as tile_sum,
)
from caspar.interop.kernels.launching import kernel as kernel, launch as launch, launch_tiled as launch_tiled
from caspar.interop.kernels.randomness import random_stream as random_stream
from caspar.interop.networks import NNModel as NNModel
from caspar.model.complex.pairs import asexpr as asexpr
from caspar.model.constraints import UnitQuaternionConstraint as UnitQuaternionConstraint
from caspar.model.dynamics import FiniteDifference as FiniteDifference
from caspar.model.elementwise import (
    Piecewise as Piecewise,
    abs as abs,
    acos as acos,
    acosh as acosh,
    asin as asin,
    asinh as asinh,
    atan as atan,
    atan2 as atan2,
    atanh as atanh,
    ceil as ceil,
    clip as clip,
    cos as cos,
    cosh as cosh,
    erf as erf,
    exp as exp,
    expm1 as expm1,
    floor as floor,
    hypot as hypot,
    log as log,
    log1p as log1p,
    log10 as log10,
    maximum as maximum,
    minimum as minimum,
    round as round,
    sign as sign,
    sin as sin,
    sinh as sinh,
    sqrt as sqrt,
    tan as tan,
    tanh as tanh,
    where as where,
)
from caspar.model.expr import Expr as Expr
from caspar.model.geometry import (
    SE2 as SE2,
    SE3 as SE3,
    SO2 as SO2,
    SO3 as SO3,
    Sim3 as Sim3,
    Sphere as Sphere,
    Stiefel as Stiefel,
)
from caspar.model.geometry.chordal import chordal_start as chordal_start
from caspar.model.implicit import expm as expm, odeint as odeint, root as root
from caspar.model.interpolation import interpolate as interpolate, spline as spline
from caspar.model.linalg import cholesky as cholesky, det as det, inv as inv, linsolve as linsolve, logdet as logdet
from caspar.model.losses import (
    Cauchy as Cauchy,
    Graduated as Graduated,
    Huber as Huber,
    SoftL1 as SoftL1,
    Tukey as Tukey,
    least_squares as least_squares,
)
from caspar.model.prior import Prior as Prior
from caspar.model.products import (
    cross as cross,
    diag as diag,
    dot as dot,
    eye as eye,
    matmul as matmul,
    outer as outer,
    trace as trace,
)
from caspar.model.proximal import Proximal as Proximal
from caspar.model.reductions import (
    Product as Product,
    Sum as Sum,
    logsumexp as logsumexp,
    norm as norm,
    segment_sum as segment_sum,
    softmax as softmax,
)
from caspar.model.shaping import concatenate as concatenate, diff as diff, stack as stack, transpose as transpose
from caspar.model.symbols import Manifold as Manifold, Parameter as Parameter, Symbol as Symbol
from caspar.model.vectorize import vmap as vmap
from caspar.model.volume import Volume as Volume

__version__: str
