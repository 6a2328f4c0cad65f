"""Models from elsewhere, as ordinary modules."""
