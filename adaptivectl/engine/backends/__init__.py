"""Runs batches of rows on processors and GPUs."""
