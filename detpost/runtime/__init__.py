"""ONNX Runtime sessions and their buffers."""
