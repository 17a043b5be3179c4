"""The iterations of `root`, `odeint` and `expm`, in the staged language. A thread takes a row and its derivatives."""
