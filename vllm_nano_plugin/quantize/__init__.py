"""Making Nano checkpoints."""
