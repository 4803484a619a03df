"""What several signals read, computed once per round."""
