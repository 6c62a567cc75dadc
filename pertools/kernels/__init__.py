"""All compiled code. It knows memory and numbers, and nothing of schemes."""
