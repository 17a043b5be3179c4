"""The iterations of `root`, `odeint` and `expm`, in the staged language. One thread takes a row, with its derivatives."""
