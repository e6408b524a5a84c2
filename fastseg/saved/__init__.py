"""A traced model as one file, and as a network that needs nothing but that file."""

from fastseg.saved.container import SUFFIX, from_bytes, read, to_bytes
from fastseg.saved.contents import Model, Saved
from fastseg.saved.network import SavedNetwork
from fastseg.saved.pickling import pickled, unpickled
from fastseg.saved.survey import portable

__all__ = [
    "SUFFIX",
    "Model",
    "Saved",
    "SavedNetwork",
    "from_bytes",
    "pickled",
    "portable",
    "read",
    "to_bytes",
    "unpickled",
]
