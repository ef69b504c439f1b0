"""Tools to see, check and rewrite a backward pass."""
