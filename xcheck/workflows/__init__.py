"""The public functions. They wire the layers below together and return records."""
