"""The commands that span the tiers: each writes or examines something, and checks the result."""
