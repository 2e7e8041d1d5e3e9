"""ORTModule: tracing a module, and running its two passes in ONNX Runtime."""
