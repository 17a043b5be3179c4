"""Other people's libraries and code: differentiable layers, neural networks and imperative kernels."""
