"""`as_plain_jax`: pools in ordinary operations, whose own derivatives are those of the rules."""
