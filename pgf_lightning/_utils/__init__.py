"""Plumbing that knows nothing of the filter."""
