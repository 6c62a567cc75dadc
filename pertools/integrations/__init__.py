"""Other libraries' interfaces. Each module needs that library, so none is imported here."""
