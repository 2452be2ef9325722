"""The parts of `train_demo_model.py`: the network, its training and a writer for each file format."""
