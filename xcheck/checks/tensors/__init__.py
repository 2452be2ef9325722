"""Plain tensors: errors by element and by channel."""
