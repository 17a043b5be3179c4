"""Direct search on the host, over the compiled model."""
