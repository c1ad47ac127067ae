"""This package runs random models in real child processes, for benchmarks and tests."""
