"""Continuing prompts, with a model on a mesh or behind a completions server."""
