"""Runs an iteration on a processor, with one row in each lane of its vectors."""
