"""This package reads and writes Hugging Face models: their configs, tensors and tokenizers."""
