"""Running steps on ONNX Runtime."""
