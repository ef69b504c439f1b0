"""Finding a model's pools and activations, and running it with something else in their place."""
