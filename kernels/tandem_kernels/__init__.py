"""Triton kernels, each beside its plain-torch reference. They know nothing of the engine."""
