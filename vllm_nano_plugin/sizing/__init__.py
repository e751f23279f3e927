"""Says how much memory a model will take when it is served, before any of its weights is downloaded."""
