"""Quantizing with text: GPTQ, smoothing and fitting a size, a decoder layer at a time."""
