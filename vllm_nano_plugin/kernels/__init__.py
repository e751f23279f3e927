"""Int8 matrix kernels behind one contract (see base.py)."""
