"""A language model through onnxruntime-genai: `python -m benchmarks.decoding`."""
