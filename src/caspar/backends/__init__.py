"""What runs a program: the NumPy interpreter, C on the CPU, or CUDA. None of them knows a model or a solver."""
