"""Carries out a plan: Casts, Q/DQ and stored weights. Nothing here decides."""
