"""Smaller weights, for bundles and for live models."""
