"""`layers`."""
