"""From PyTorch's operators to ONNX's, with PyTorch's numbers and PyTorch's gradients."""
