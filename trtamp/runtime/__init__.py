"""Everything that touches TensorRT or CUDA."""
