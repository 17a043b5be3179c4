"""Complex expressions, as pairs of real ones. Nothing below the model layer sees them.

Real code stays as it is: `asexpr` raises `NotReal` for anything complex, and an operation that has a complex form
catches that. So real models pay nothing, and where there is no such form the user gets the error.
"""
