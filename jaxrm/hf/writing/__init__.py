"""This package exports a model in a form that unmodified `transformers` or PEFT loads."""
