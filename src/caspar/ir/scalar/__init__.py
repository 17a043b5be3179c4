"""Scalar expressions as an interned graph: operations, rewrites and derivatives."""

from caspar.ir.scalar import integers, ops, rules  # noqa: F401  (importing fills the tables that `make` reads)
