"""What every adapter needs to put a guard into a toolkit. Start reading at `session`."""
