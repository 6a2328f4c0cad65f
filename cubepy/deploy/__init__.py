"""Models in and out: ONNX import, and bundles that run without Python."""

__all__: list[str] = []
