"""Comparing a JAX function with the torch function that it was ported from."""
