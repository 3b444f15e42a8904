"""Moved to `sampling`."""

from txl_export.backends.sampling import Rule, Uniforms, check_finite

__all__ = ["Rule", "Uniforms", "check_finite"]
