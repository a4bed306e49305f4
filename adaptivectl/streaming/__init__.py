"""Sweeps on disk and on Dask."""
