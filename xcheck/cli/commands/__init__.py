"""One module per command, named after it and holding a click `command`."""
