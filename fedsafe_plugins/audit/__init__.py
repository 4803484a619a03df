"""The record of what the guard decided."""
