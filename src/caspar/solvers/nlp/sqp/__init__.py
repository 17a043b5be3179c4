"""Sequential quadratic programming, and with one iteration the real-time iteration."""
