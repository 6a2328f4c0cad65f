"""Serving beyond one process: over HTTP, which `cubepy serve` starts, and on Ray."""

from cubepy.serve.on_ray import RayPredictor, ray_deployment

__all__ = ["RayPredictor", "ray_deployment"]
