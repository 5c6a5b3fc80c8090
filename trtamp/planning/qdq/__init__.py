"""Decides where quantizers go."""
