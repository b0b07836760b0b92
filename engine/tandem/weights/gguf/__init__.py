"""A GGUF file, presented as a folder in transformers' format. Only `tensors` imports torch."""
