"""The sides of the GPU benchmarks. Each runs in its own process, and yields its figures."""
