"""Built engines on disk. Each file starts with the digest of the rest, so that damage shows."""

import contextlib
import hashlib
from collections.abc import Iterator
from pathlib import Path

import torch

from fastseg import files
from fastseg.arrays import bytes_of
from fastseg.backends.tensorrt import library
from fastseg.backends.tensorrt.export import Part
from fastseg.ir import Graph
from fastseg.ir.parts import tensors_in, with_tensors
from fastseg.target import Card

DIGEST_BYTES = 32


def path_of(part: Part, card: Card | None) -> Path:
    """Found without an export, which takes seconds."""
    setting = (card, library.version(), torch.__version__, part.dtype, part.inputs, part.outputs)
    digest = hashlib.sha256(repr(setting).encode())
    for piece in _pieces(part.graph):
        digest.update(piece)
    return files.cache_folder() / "tensorrt" / f"{digest.hexdigest()}.engine"


def load(path: Path) -> bytes | None:
    try:
        content = path.read_bytes()
    except OSError:
        return None
    engine = content[DIGEST_BYTES:]
    return engine if hashlib.sha256(engine).digest() == content[:DIGEST_BYTES] else None


def save(path: Path, engine: bytes) -> None:
    files.keep(path, hashlib.sha256(engine).digest() + engine, "A TensorRT engine")


def forget(path: Path) -> None:
    with contextlib.suppress(OSError):
        path.unlink()


def _pieces(graph: Graph) -> Iterator[bytes | memoryview]:
    number = {node: i for i, node in enumerate(graph.nodes)}
    for node in graph.nodes:
        work = (node.op, *((step.op, step.view) for step in node.epilogue))
        outline = with_tensors(work, lambda x: x.to("meta"))
        yield repr((outline, node.pool, node.shape, [number[x] for x in node.sources])).encode()
        yield from map(bytes_of, tensors_in(work))
    yield repr([number[output] for output in graph.outputs]).encode()
