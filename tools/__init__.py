"""Build support. None of it is installed."""
