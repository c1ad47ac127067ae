"""The run folder, and saving, opening and resharding its checkpoints."""
