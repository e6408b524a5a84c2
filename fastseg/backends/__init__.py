"""The ways to run a node. Each answers "can you run this?" and "build it"."""

from fastseg.backends.base import Backend, Buffer, Launch, Memory
from fastseg.backends.cpu import CpuBackend
from fastseg.backends.native import NativeBackend
from fastseg.backends.pytorch import TorchBackend

__all__ = ["Backend", "Buffer", "CpuBackend", "Launch", "Memory", "NativeBackend", "TorchBackend"]
