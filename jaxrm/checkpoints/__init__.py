"""This package manages a run's folder, and saves, opens and reshards its checkpoints."""
