"""Solving problems with a policy: labels from its rollouts, and search with a verifier."""
