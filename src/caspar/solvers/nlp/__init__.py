"""A primal-dual interior-point method, and the KKT systems through which it solves."""
