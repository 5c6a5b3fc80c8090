"""A model in memory as an onnx-graphsurgeon graph: loading, saving, walking, typing and running it."""
