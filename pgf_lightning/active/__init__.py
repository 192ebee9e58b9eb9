"""Asking for the labels that matter, and posteriors that are made to be updated online."""
