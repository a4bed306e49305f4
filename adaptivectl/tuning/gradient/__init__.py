"""The derivatives of costs."""
