"""Fills a built model from its files, or from an update."""
