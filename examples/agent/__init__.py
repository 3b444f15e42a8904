"""Train an agent with RLlib, and run it without Ray."""
