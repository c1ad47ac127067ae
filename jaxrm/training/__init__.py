"""The one trainer: its optimizer, step, loop, logging and memory plan."""
