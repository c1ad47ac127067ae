"""This package holds the parts of `benchmarks/cpu.py`."""
