"""Turns a checkpoint into a bundle."""

from txl_export.export.pipeline import ExportResult, export_bundle

__all__ = ["ExportResult", "export_bundle"]
