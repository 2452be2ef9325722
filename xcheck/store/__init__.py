"""The SQLite repo. No other package knows SQL."""
