"""The document encoder turns a passage into vectors that a frozen LM attends to."""
