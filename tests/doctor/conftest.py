import sys
from pathlib import Path

# The benchmarks' machinery for local processes. Child processes are given this path too.
sys.path.append(str(Path(__file__).parents[2] / "benchmarks"))
