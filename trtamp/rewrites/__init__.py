"""Exact equivalents of what TensorRT refuses or mistranslates. `table.py` lists them."""
