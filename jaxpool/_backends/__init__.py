"""How each platform runs one pass of short windows. `interface.py` says what they all do."""
