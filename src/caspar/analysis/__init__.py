"""Answers to "why?", in the user's own names and lines."""
