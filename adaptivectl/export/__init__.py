"""A sampled controller as C, as an FMU, or stepped from Python."""
