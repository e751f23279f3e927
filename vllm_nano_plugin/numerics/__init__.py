"""Arithmetic in plain torch, with no knowledge of files or models."""
