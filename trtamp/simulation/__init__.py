"""Runs a typed graph on ONNX Runtime with real rounding."""
