"""Readers that turn the user's data into a checked stream of feeds for one model."""
