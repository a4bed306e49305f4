"""Whether a design meets its requirements, and what its metrics depend on."""
