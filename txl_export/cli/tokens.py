"""Moved to context.py."""

from txl_export.cli.context import read_tokens

__all__ = ["read_tokens"]
