"""The parts of `sweep`: an experiment file becomes runs, runs become jobs, and their experiments become cells."""
