"""Check that a machine or a cluster can train, before a long run finds out."""
