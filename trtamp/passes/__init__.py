"""Rewrites that keep a model's values. Each edits the model it is given, and changes nothing on a second run."""
