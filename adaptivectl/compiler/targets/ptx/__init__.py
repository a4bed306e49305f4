"""Runs an iteration on NVIDIA GPUs, with one row in each thread."""
