"""Open a model by any of its names, and hold it on a mesh as a Flax module."""
