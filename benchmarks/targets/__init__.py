"""The speed, scaling and memory targets. Each case prints its rows of one table."""
