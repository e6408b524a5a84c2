"""Regions on TensorRT. The library itself is imported only when a region is built."""

from fastseg.backends.tensorrt.backend import Declined, TensorRtBackend

__all__ = ["Declined", "TensorRtBackend"]
