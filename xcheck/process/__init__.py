"""Child processes: timeouts, logs and the channel to a worker."""
