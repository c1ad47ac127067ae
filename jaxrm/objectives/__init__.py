"""The losses: the built-in ones, and the bases from which users make their own."""
