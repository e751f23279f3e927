"""The Nano format: what a checkpoint must hold, and reading and writing it."""
