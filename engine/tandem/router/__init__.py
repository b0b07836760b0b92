"""Placement, admission and the life of a stream."""
