"""Regions of attraction that interval arithmetic has proved."""
