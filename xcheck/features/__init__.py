"""A folder per feature: its public function, result, logic and view. Importing a folder loads nothing."""
