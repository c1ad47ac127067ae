"""This package turns users' files into tokenized examples, and orders them. It needs no JAX."""
