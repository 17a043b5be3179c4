"""What users write: lazy array expressions, geometry and losses."""

from caspar.model import expr  # noqa: F401  (first: `Expr`'s methods and the modules that serve them import each other)
