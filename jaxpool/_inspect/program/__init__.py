"""Finding, swapping, rewriting and reporting on the pools and activations of a traced program."""
