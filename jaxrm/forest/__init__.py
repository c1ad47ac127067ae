"""From examples to rows of token trees, with what is read out of them. NumPy only."""
