"""Wrappers for the parts of torch that have no extension point."""
