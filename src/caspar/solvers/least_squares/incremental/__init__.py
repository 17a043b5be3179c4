"""Levenberg-Marquardt for problems whose rows and unknowns come and go between solves.

Each row keeps its linearisation, and is evaluated again only if its data or its unknowns have changed. The factor
keeps what no such row reaches. So what is kept is never stale: it is what a fresh evaluation would give.

`method`, `system`, `rows`, `blocks` and `sources` stage the program. `layout` is what the host must know of it, and
`state` and `runner` are the host's part.
"""
