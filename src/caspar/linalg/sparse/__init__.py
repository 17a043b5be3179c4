"""Sparse LDLᵀ without pivoting, by the multifrontal method.

The host orders the matrix (`analysis`), finds its dense fronts (`fronts`), and decides which team works on which
(`plan`). The staged code (`factor`, `substitute`, `ldl`) reads all of that from tables, so its text is the same
for every matrix. The loops of the analysis are `native`.
"""
