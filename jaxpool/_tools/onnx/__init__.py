"""Pools as ONNX nodes, while jax2onnx converts a model."""
