"""One importer per foreign tool: its files in, records out."""
