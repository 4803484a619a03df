"""Finding installed plugins, checking their hooks, and describing them."""
