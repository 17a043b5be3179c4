"""What models and solvers are compiled through: scalar graphs, stages of them over rows, and programs."""
