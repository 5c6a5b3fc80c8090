"""Widens a plan until it is within tolerance."""
