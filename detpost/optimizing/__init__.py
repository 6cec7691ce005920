"""Faster variants of a model, and the checks that they have to pass. These modules import `onnx`."""
