"""The backend of torch.compile, which runs a graph's two passes in ONNX Runtime, and ORTModule around it."""
