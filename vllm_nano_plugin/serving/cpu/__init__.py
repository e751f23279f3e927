"""What makes a step on a CPU short and repeatable."""
