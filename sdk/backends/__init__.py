"""Backends: TensorRT and onnxruntime behind one protocol."""
