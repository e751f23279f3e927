"""Drafting on the V2 model runner, through its registry of speculators."""
