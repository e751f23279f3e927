"""Drafting on the V1 model runner, which vLLM had until 0.33."""
