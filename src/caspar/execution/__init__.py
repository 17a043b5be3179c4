"""The run time: a compiled program, its set-up, one solve and a batch. It imports no compiler."""
