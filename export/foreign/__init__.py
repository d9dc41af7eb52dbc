"""A user's own image model, from Hugging Face, timm or an ONNX file."""
