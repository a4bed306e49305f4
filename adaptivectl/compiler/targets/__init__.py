"""Reads a graph as code for a processor or a GPU."""
