"""Scripts that measure the package against its peers, its floors and its targets."""
