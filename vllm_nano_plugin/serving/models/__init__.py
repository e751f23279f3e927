"""Thin subclasses of vLLM's models, which stand in for them under nano_int8."""
