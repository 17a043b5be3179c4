"""The quadrotor, with the symbols and the barrier that the arguments name."""

import sys

from benchmarks.peers import trajectory_models
from benchmarks.peers.casadi_solvers import Peer, trajectory

answer = Peer.ipopt(*trajectory(trajectory_models.quadrotor, sys.argv[2]), sys.argv[3]).solve()
assert answer["success"]
print(answer["cost"])
