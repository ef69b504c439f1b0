"""`swap_pools`: the rules of jaxpool, in a model that was written without it."""
