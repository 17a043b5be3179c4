"""From stages and blocks to the loops and buffers of a program."""
