from txl_export.storage.atomic import identity

__all__ = ["identity"]
