"""The published rules that the other defenses are compared with."""
