"""How each series of experiments has moved, and why."""
