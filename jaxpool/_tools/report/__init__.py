"""The values and gradients at a model's sites, and what is wrong with them."""
