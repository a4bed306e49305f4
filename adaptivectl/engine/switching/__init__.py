"""Filippov solutions and resets: each switch is held in a mode, which changes only at events."""
