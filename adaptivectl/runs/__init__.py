"""Starts, plans, and the verbs that run them: `simulate`, `sweep` and `replay`."""
