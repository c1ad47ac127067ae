"""What trains: a decoder built from layer specs, its heads, and its forward pass on a mesh."""
