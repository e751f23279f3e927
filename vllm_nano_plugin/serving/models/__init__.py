"""Our own vLLM models: the draft head, and the public names of Qwen3's classes."""
