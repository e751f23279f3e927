"""Nano checkpoints as transformers models: the reference for tests and evaluation."""
