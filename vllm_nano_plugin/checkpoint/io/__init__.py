"""Folders, the hub and safetensors files, whatever model they hold."""
