"""What a lowered model is made of: squares, blocks of unknowns, sparse rows."""
