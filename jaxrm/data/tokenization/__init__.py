"""This package renders texts, tokenizes them, and cuts them to length."""
