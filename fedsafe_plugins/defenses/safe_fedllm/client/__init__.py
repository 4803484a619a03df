"""On a client: recording the steps of its training, or those of a shadow adapter."""
