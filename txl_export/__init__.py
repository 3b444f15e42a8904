"""Deploy Transformer-XL."""
