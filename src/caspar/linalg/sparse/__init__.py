"""Sparse LDLᵀ without pivoting, by the multifrontal method.

The host orders the matrix (`analysis`), finds its dense fronts (`fronts`), and decides which team works on which
(`plan`). The staged code (`factor`, `substitute`, `ldl`) reads all of that from tables, so its text is the same
for every matrix.
"""

from caspar.linalg.sparse.ldl import Pattern, SparseLdl
from caspar.linalg.sparse.placement import HostLdl, sparse_ldl

__all__ = ["HostLdl", "Pattern", "SparseLdl", "sparse_ldl"]
