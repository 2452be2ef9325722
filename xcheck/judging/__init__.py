"""Where two experiments meet, and the gates that turn their distance into a verdict. Nothing here opens a repo."""
