"""Imperative kernels: Python's source, translated to the staged language with Python's meaning."""

from caspar.interop.kernels.intrinsics import atomic_add, tid
from caspar.interop.kernels.launching import KernelFunction, kernel, launch

__all__ = ["KernelFunction", "atomic_add", "kernel", "launch", "tid"]
