"""Simulates a typed model, and measures its outputs against FP32's."""
