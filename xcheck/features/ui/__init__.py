"""A read-only site on a repo: served on loopback, or written as files."""
