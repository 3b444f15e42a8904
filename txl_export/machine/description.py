from txl_export.machine import describe_machine

__all__ = ["describe_machine"]
