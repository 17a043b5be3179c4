"""The KKT matrix of a model with sparse rows, which the interior-point method and sensitivities share."""

from caspar.solvers.nlp.kkt.augmented import AugmentedSystem
from caspar.solvers.nlp.kkt.model import Model
from caspar.solvers.nlp.kkt.system import KKTSystem

__all__ = ["AugmentedSystem", "KKTSystem", "Model"]
