"""ONNX files as such: scanning, sizing and converting them."""
