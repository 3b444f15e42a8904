"""File formats, read lazily and without running anything that they name."""
