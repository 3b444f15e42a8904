"""Atomic writes and JSON files."""

import os

Location = str | os.PathLike[str]
