"""vLLM's methods for int8 linears, tables and experts."""
