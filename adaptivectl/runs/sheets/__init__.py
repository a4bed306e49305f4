"""Reads a table of numbers from text, as instruments, spreadsheets and people save it."""
