"""Failures that a user can act on. Any other exception is a bug."""


class TxlError(Exception):
    """Carries a one-line message that names the cause and the remedy."""

    exit_status = 1


class CheckError(TxlError):
    """A check ran and the result was wrong."""


class InputError(TxlError, ValueError):
    """A file, value or option can't be used."""

    exit_status = 2


class UnavailableError(TxlError):
    """This machine lacks a library or a device that the job needs."""

    exit_status = 3
