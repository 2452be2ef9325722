"""`list`, `show`, `tag`, `rm`, `runtimes` and `doctor`."""
