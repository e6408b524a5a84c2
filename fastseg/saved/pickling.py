"""A network as bytes for another process of the same program. Unlike a file, these may run code."""

import io
import pickle
from typing import Any

import torch

from fastseg.errors import ModelError, UnsupportedError, one_line
from fastseg.network import ModuleNetwork, Network
from fastseg.preprocess import Preprocess
from fastseg.saved.container import from_bytes, to_bytes
from fastseg.saved.contents import Saved
from fastseg.saved.network import SavedNetwork
from fastseg.saved.survey import opening_now, portable


def pickled(network: Network, preprocess: Preprocess) -> bytes:
    """The module, which can be traced for any call. If that holds a lambda or the like, its saved form."""
    problem = None
    if isinstance(network, ModuleNetwork):
        try:
            _Pickler(content := io.BytesIO()).dump((network.model, opening_now(network)))
            return content.getvalue()
        except Exception as error:
            problem = one_line(error)
    try:
        return pickle.dumps(to_bytes(Saved(portable(network, preprocess), preprocess)))
    except UnsupportedError as error:
        raise ModelError(f"the model cannot be pickled ({problem}), and {error}") from error


def unpickled(content: bytes, device: torch.device) -> Network:
    source = pickle.loads(content)
    if isinstance(source, bytes):
        return SavedNetwork(from_bytes(source).model, device)
    model, opening = source
    return ModuleNetwork(model, device, opening)


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if not isinstance(value, torch.jit.ScriptModule):
            return NotImplemented
        torch.jit.save(value, content := io.BytesIO())
        return torch.jit.load, (io.BytesIO(content.getvalue()),)
