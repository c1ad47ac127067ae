"""This package holds the model: a decoder built from layer specs, its heads, its forward pass."""
