"""The file: safetensors, with one JSON document in its metadata."""

import io
import json
import zlib
from pathlib import Path
from typing import Any, BinaryIO

import safetensors.torch
from safetensors import SafetensorError
from torch import Tensor

from fastseg.arrays import bytes_of
from fastseg.building import building
from fastseg.errors import ModelError, UnsupportedError, one_line, plain_cause
from fastseg.saved.checks import check_model
from fastseg.saved.codec import Decoder, Encoder
from fastseg.saved.contents import Saved

SUFFIX = ".fastseg"
VERSION = 1
KEY = "fastseg"  # the only one, because safetensors writes several in any order
MAX_HEADER_BYTES = 2**25


def to_bytes(saved: Saved) -> bytes:
    """Raises UnsupportedError rather than make a file that would not load."""
    encode = Encoder()
    try:
        document = {"saved": encode(saved), "shared": encode.shared}
        _decoded(document, encode.tensors)
        return packed(document, encode.tensors)
    except (ValueError, KeyError) as error:  # safetensors has no name for some types
        raise UnsupportedError(f"the model cannot be saved: {error}") from error


def read(path: Path) -> Saved:
    try:
        if not path.is_file():
            raise ModelError(
                f"cannot load {path}: {'it is not a' if path.exists() else 'there is no such'} file"
            )
        with path.open("rb") as file:
            return _load(file, str(path))
    except OSError as error:
        raise ModelError(f"cannot load {path}: {plain_cause(error)}") from error


def from_bytes(content: bytes) -> Saved:
    return _load(io.BytesIO(content), "the model")


def packed(document: dict[str, Any], tensors: dict[str, Tensor]) -> bytes:
    text = _compact({"version": VERSION, "checksum": _checksum(document, tensors), **document})
    content = safetensors.torch.save(tensors, {KEY: text})
    if int.from_bytes(content[:8], "little") > MAX_HEADER_BYTES:
        raise ValueError(f"its graph takes more than {MAX_HEADER_BYTES >> 20} MiB")
    return content


def unpacked(file: BinaryIO) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """The tensors are copies, so nothing that later happens to the file reaches them."""
    document = _document(file)
    version, checksum = document.pop("version", None), document.pop("checksum", None)
    if type(version) is not int or version < 1:
        raise ValueError("it is damaged: it has no version")
    if version > VERSION:
        raise ValueError(
            f"it is of format version {version}, and this fastseg reads up to {VERSION}; upgrade fastseg"
        )
    file.seek(0)
    try:
        tensors = safetensors.torch.load(file.read())
    except (SafetensorError, KeyError, RuntimeError) as error:
        raise ValueError(f"it is damaged or cut short ({one_line(error)})") from error
    if checksum != _checksum(document, tensors):
        raise ValueError("it is damaged: its checksum is wrong")
    return document, tensors


def _load(file: BinaryIO, name: str) -> Saved:
    try:
        with building():
            return _decoded(*unpacked(file))
    except RecursionError as error:
        raise ModelError(f"cannot load {name}: it is nested too deeply") from error
    except ValueError as error:
        raise ModelError(f"cannot load {name}: {one_line(error)}") from error


def _document(file: BinaryIO) -> dict[str, Any]:
    """From the header alone, so that another kind of file is refused at once, however large it is."""
    length = int.from_bytes(file.read(8), "little")
    header = file.read(length) if length <= MAX_HEADER_BYTES else b""
    if header.startswith(b"{"):
        try:
            match json.loads(header):
                case {"__metadata__": {"fastseg": str(text)}} if isinstance(
                    document := json.loads(text), dict
                ):
                    return document
        except ValueError as error:
            raise ValueError(f"it is damaged or cut short ({one_line(error)})") from error
    raise ValueError("it is not a saved fastseg model; `fastseg compile` or `save` makes one")


def _decoded(document: dict[str, Any], tensors: dict[str, Tensor]) -> Saved:
    saved = Decoder(document.get("shared"), tensors)(document.get("saved"))
    if not isinstance(saved, Saved):
        raise ValueError("it holds no model")
    check_model(saved.model)
    return saved


def _checksum(document: dict[str, Any], tensors: dict[str, Tensor]) -> int:
    checksum = zlib.crc32(_compact(document).encode())
    for name, tensor in sorted(tensors.items()):
        label = _compact([name, str(tensor.dtype).removeprefix("torch."), list(tensor.shape)])
        checksum = zlib.crc32(bytes_of(tensor), zlib.crc32(label.encode(), checksum))
    return checksum


def _compact(value: Any) -> str:
    return json.dumps(value, separators=(",", ":"), allow_nan=False)
