"""Gradients and hooks at the layers of a Flax model."""
