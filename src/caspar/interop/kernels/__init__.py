"""Imperative kernels: Python's source, translated to the staged language with Python's meaning."""
