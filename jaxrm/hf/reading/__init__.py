"""Open a model's files, and read any block of its tensors."""
