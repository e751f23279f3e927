"""What runs in every vLLM process, before any model is built. It must stay cheap to import."""
