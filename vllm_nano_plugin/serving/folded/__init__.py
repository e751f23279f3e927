"""Serves a model with its residual stream rotated. checkpoint/model/folding.py says what that means."""
