"""From text to ids: render, tokenize, cut to length."""
