"""Programs that use a bundle or a model repository, to read and to copy."""
