"""How much of a set converges, and where its edge lies."""
