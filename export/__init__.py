"""PyTorch to ONNX to FP16 and INT8 to TensorRT, with an accuracy gate at each step."""
