"""A traced model as one file, and as a network that needs nothing but that file."""

from fastseg.saved.container import SUFFIX, read, to_bytes
from fastseg.saved.contents import Model, Saved
from fastseg.saved.network import network_of
from fastseg.saved.pickling import pickled, unpickled
from fastseg.saved.survey import portable

__all__ = [
    "SUFFIX",
    "Model",
    "Saved",
    "network_of",
    "pickled",
    "portable",
    "read",
    "to_bytes",
    "unpickled",
]
