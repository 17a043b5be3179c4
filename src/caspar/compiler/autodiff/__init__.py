"""Derivatives of stages, and their sparsity."""
