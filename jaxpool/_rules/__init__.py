"""The derivative rules. They are the same on every platform."""
