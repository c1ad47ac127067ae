"""This package samples from a causal LM, on a mesh or behind a completions server."""
