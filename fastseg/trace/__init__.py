"""From a PyTorch module to IR. Only this package knows ATen and the details of torch.export."""

from fastseg.trace.export import Trace, trace

__all__ = ["Trace", "trace"]
