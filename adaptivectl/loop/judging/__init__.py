"""A run of a loop as a system for the engine, and the verdict on it."""
