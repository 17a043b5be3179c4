"""The file that `Solver.save` writes: the model and its settings, and no compiled code. See docs/deploying.md."""
