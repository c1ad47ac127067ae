"""This package solves problems with a policy: it labels rollouts, and searches with a verifier."""
