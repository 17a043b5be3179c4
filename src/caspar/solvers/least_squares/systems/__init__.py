"""Ways to linearise a least-squares problem and to solve for a damped step."""
