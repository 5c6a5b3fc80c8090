"""Compares two models tensor by tensor."""
