"""What the methods share: their interface, termination, the outer loop and the second-order checks."""
