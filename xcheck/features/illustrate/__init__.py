"""Pictures and a likely cause, for a comparison's HTML report."""
