"""What `fastseg run` makes of its results."""
