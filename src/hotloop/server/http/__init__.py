"""The web server around the protocols."""
