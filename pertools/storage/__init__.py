"""Items by slot. Nothing here knows of priorities."""
