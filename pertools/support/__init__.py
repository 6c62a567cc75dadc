"""Plumbing that every layer shares. There is one of each thing here."""
