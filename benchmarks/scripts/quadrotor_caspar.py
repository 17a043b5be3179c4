"""The quadrotor on arrays. The argument is added to its mass, which is an edit."""

import sys

from examples import quadrotor

quadrotor.MASS += float(sys.argv[1])
result = quadrotor.on_arrays(100)[0].solve()
assert result.success
print(result.cost)
