from txl_export.cli.options import check_destinations

__all__ = ["check_destinations"]
