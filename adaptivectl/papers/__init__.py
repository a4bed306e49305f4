"""What belongs to one paper alone: its loops, its analysis and the comparison with it."""
