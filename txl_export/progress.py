"""How long jobs report their progress, without knowing who shows it."""

from collections.abc import Callable

Progress = Callable[[int, int], None]  # done, total
StageProgress = Callable[[str, int, int], None]  # the stage's name, done, total


def no_progress(done: int, total: int) -> None:
    pass


def no_stages(stage: str, done: int, total: int) -> None:
    pass
