"""From a PyTorch module to IR. Only this package gives ATen ops a meaning, and knows how to export."""

from fastseg.trace.export import Output, Trace, trace

__all__ = ["Output", "Trace", "trace"]
