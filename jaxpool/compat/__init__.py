"""Drop-ins for the pools of `torch.nn.functional`, `torch.nn` and `flax.linen`."""
