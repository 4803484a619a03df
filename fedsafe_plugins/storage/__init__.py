"""What is written to disk or sent over the wire. Nothing here is pickled."""
