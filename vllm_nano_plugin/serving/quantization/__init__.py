"""Decides which of vLLM's layers hold which of a checkpoint's modules as int8."""
