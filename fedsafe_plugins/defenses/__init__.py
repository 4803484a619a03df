"""The built-in defenses. Each registers through an entry point, like any other plugin."""
