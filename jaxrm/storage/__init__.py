"""Where files are kept, and how they are replaced whole."""
