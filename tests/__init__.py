import os

# ONNX Runtime starts a thread that reports to its makers some seconds after import. Tests use loopback only.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
