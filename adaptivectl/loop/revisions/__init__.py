"""Tells whether a model still computes what it did."""
