"""Judging a round, and keeping a run's history. Start reading at `guard`, then `round`."""
