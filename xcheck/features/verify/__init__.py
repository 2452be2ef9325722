"""One verdict on a port, with no baseline and no tolerance."""
