"""Replay, the CPU's counterpart of CUDA graphs: a small step is recorded, then run without the model's Python."""
