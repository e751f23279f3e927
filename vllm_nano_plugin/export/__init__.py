"""Writes Nano checkpoints in the formats of other runtimes."""
