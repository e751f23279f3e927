"""Building a Nano model, and our own classes: the draft head, and the public names of Qwen3's."""
