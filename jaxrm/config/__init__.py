"""A run's settings, joined from each part's own; recipes; the model and data that they name."""
