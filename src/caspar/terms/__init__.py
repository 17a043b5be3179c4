"""From a model to terms: one scalar template over many rows. Then from terms to kernels."""
