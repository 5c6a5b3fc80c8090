"""The public functions, one module each, and the steps that they share."""
