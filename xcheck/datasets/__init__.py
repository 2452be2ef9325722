"""From files on disk to the tensors that a model is fed: frames, labels and preprocessing."""
