"""Why and where a port differs from its reference. Workflows hand it arrays and callables."""
