"""What `tacit bench` runs."""
