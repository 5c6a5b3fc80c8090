"""Post-training quantization: calibration, smoothing, GPTQ and bias correction."""
