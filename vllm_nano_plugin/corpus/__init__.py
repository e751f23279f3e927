"""Text that users bring for calibration, evaluation and prompts."""
