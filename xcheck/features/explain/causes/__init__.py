"""The causes, by where they act."""
