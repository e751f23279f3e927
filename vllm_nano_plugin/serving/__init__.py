"""The `nano_int8` quantization method. Only this package and plugin.py import vLLM."""
