"""Judges a typed model's outputs against FP32."""
