"""Model export to ONNX and OpenVINO, INT8 quantization, and validation of the exported files."""
