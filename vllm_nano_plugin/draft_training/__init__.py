"""Multi-token prediction heads in transformers: the reference for the engine's drafts, and their training."""
