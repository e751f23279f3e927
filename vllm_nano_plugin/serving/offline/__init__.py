"""Real engines for the commands that measure and train."""
