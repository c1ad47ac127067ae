"""From users' files to tokenized examples, and their order. NumPy only."""
