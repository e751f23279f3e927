"""Writes a folder that is ready to share, whole or not at all."""
