"""A loop's attractors, and the starts that lead to each."""
