"""The ways to run a node. Each answers "can you run this?" and "build it"."""

from fastseg.backends.base import Backend, Buffer, Launch, Memory, Timed
from fastseg.backends.cpu import CpuBackend
from fastseg.backends.cpu_int8 import CpuInt8Backend
from fastseg.backends.hopper import HopperBackend
from fastseg.backends.layers import CpuLayerBackend, LayerBackend
from fastseg.backends.native import NativeBackend
from fastseg.backends.pyramid import PyramidBackend
from fastseg.backends.pytorch import RoundingBackend, TorchBackend
from fastseg.backends.tensorrt import Declined, TensorRtBackend

__all__ = [
    "Backend",
    "Buffer",
    "CpuBackend",
    "CpuInt8Backend",
    "CpuLayerBackend",
    "Declined",
    "HopperBackend",
    "Launch",
    "LayerBackend",
    "Memory",
    "NativeBackend",
    "PyramidBackend",
    "RoundingBackend",
    "TensorRtBackend",
    "Timed",
    "TorchBackend",
]
