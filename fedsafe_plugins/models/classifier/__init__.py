"""A classifier's last layer, and the class representations that feed it."""
