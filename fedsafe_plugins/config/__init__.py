"""The settings of a guard, and the files that hold them."""
