"""Derivatives of a solution by its parameters."""
