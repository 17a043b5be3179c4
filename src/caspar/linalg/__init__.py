"""Linear algebra in the staged language. It knows matrices, and no model."""
