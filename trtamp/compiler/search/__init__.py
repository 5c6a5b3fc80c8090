"""Finds the layers that must fall back to a higher precision."""
