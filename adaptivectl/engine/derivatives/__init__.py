"""Keeps derivatives right under error control and across jumps."""
