"""Batched serving within a process: many callers' rows become a few calls of a model."""
