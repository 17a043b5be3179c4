"""A solver as a project that needs no Python."""
