"""Runs the FP32 model on the data, and chooses scales from what it saw."""
