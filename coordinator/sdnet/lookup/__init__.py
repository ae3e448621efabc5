"""Finds the files that the names in `Options` mean, and tells whether a file has changed."""
