"""Opens a checkpoint, a draft head, an overlay or another tool's model."""
