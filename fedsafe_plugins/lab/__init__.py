"""Tasks, attacks and simulations that measure defenses."""
