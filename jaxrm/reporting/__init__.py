"""This package draws runs' curves, scores and mistakes as one HTML page."""
