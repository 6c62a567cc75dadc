"""The checkpoint's file format, which docs/storage.md describes. Nothing here knows a buffer."""

from pertools.checkpoint.archive import CheckpointError
