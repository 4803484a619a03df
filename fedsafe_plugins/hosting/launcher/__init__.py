"""Attaching a guard to a script that doesn't know of it."""
