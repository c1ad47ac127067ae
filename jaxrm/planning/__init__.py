"""Choose the backends, the mesh and the batch shapes with which a model runs."""
