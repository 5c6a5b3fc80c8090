"""Finds the layers to blame for a candidate's error, says why, and finds what cures it."""
