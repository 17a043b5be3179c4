"""The KKT matrix of a model with sparse rows, which the interior-point method and sensitivities share."""

from caspar.solvers.kkt.augmented import AugmentedSystem
from caspar.solvers.kkt.model import Model
from caspar.solvers.kkt.system import KKTSystem

__all__ = ["AugmentedSystem", "KKTSystem", "Model"]
