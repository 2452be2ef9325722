"""What reports and bundles need from the repo and the data."""
