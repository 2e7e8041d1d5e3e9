"""The CUDA and ROCm backend: lowering, loop fusion and Triton codegen."""
