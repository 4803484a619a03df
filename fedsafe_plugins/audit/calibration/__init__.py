"""Choosing a threshold from the suspicion scores in a run's log."""
