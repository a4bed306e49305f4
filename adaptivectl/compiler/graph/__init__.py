"""Turns JAX functions into a graph of scalar operations, exactly."""
