"""Where programs that load an engine themselves find the plugin."""
