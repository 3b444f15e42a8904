"""How long jobs report their progress, without knowing who shows it."""

from collections.abc import Callable

Progress = Callable[[int, int], None]  # done, total


def no_progress(done: int, total: int) -> None:
    pass
