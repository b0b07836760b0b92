"""Attention backends: each turns a step's entries into a plan, and attends by it in every layer."""
