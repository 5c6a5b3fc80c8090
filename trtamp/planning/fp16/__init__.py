"""Decides which nodes can run in 16 bits."""
