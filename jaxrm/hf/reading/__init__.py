"""This package opens a model's files, and reads any block of its tensors."""
