"""This package holds the sides of the GPU benchmarks, each of which runs in its own process."""
