"""Finds what a step could pass over."""
