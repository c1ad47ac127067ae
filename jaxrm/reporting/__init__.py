"""Runs' curves, scores and mistakes as one HTML page."""
