"""The Nano format: its entries, their names and checks, and which modules are quantized."""
