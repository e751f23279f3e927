"""The tensors that a model's config implies, as transformers builds it."""
