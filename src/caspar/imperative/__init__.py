"""Imperative kernels: Python's source, translated to the staged language with Python's meaning."""

from caspar.imperative.intrinsics import atomic_add, tid
from caspar.imperative.launching import KernelFunction, kernel, launch

__all__ = ["KernelFunction", "atomic_add", "kernel", "launch", "tid"]
