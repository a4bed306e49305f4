"""Estimates the numbers in a plant from logged experiments."""
