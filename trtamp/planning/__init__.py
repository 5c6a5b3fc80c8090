"""Decides each node's type from the graph and its ranges. Nothing here edits a graph or runs a model."""
