"""Atomic writes and JSON files."""
