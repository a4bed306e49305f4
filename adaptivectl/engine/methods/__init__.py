"""The methods that take one step."""
