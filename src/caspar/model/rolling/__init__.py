"""Re-rolling: what a Python loop wrote out many times becomes one formula of a row number, as `vmap` would make it.

This works on expressions as they were written. Folding a 0 or a 1 first would tell equal steps apart.
"""
