"""`bundle`, `export`, `inputs` and `merge`: what leaves a repo or enters it."""
