"""Buffers to files and back. docs/storage.md describes the format."""
