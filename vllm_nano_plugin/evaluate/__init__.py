"""How far a candidate model's output is from a reference model's."""
