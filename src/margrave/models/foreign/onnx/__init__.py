"""Run an ONNX graph with plain torch calls, so that it can be attacked and bounded."""
