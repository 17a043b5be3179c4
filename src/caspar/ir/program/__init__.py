"""The staged language in which solvers are written, and its passes."""
