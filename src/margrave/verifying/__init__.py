"""VNN-LIB properties of ONNX models: reading them, and deciding them."""
