"""Decides what to draft, and how much of it pays. Nothing here needs vLLM, and nothing here can change an answer."""
