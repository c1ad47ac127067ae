"""The document encoder: it turns a passage into vectors that a frozen LM attends to."""
