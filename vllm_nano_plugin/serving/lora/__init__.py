"""Gives each token its own request's LoRA adapter, or none, where vLLM would give it another's."""
