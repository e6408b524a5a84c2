"""What a worker is given, and what it gives back."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, TypeAlias

from fastseg.archive.listing import Item
from fastseg.archive.products import Product
from fastseg.outputs.pictures import overlay_suffix

Kind: TypeAlias = Literal["output", "masks", "stats"]  # as the command's flags are named


@dataclass
class Outcome:
    error: str | None = None
    drafts: dict[Kind, dict[Product, Path]] = field(default_factory=dict)
    summary: Any = None  # of its frames, for the command's closing line
    dropped: int = 0


def product_name(item: Item, kind: Kind) -> str:
    """Within the output's folder, or within a label's folder there."""
    if kind == "output":
        return item.name + overlay_suffix(item.path if item.is_image else None)
    if kind == "masks":
        return f"{item.name}.png" if item.is_image else item.name
    return f"{item.name}.{'image' if item.is_image else 'video'}.jsonl"
