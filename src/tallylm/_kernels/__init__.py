"""What compiled kernels are built from: the decorators, raw memory access and SIMD lanes."""
