"""Pure functions on arrays: no files, no SQL, no printing."""
