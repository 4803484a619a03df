"""Before a run: simulating clients, and fitting a probe to their updates."""
