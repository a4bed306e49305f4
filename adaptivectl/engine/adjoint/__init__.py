"""Reverse mode in lanes."""
