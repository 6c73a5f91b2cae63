"""Training with quantization, in fp8, and with 2:4 sparsity."""
