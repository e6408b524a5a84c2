"""From a PyTorch module to IR. Only this package gives ATen ops a meaning, and knows how to export."""

from fastseg.trace.export import Trace, trace

__all__ = ["Trace", "trace"]
