"""Buffers to files and back. docs/checkpoints.md describes the format."""
