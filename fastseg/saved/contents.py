"""What a saved file holds."""

from dataclasses import dataclass

from fastseg.ir import Graph, Shape, Size
from fastseg.painting import DEFAULT_PALETTE, Colour
from fastseg.preprocess import Preprocess
from fastseg.probe import Opening, SizeRule
from fastseg.quantise.record import Calibration
from fastseg.saved.nests import Nest
from fastseg.signature import Output


@dataclass(frozen=True, eq=False)
class Path:
    """One trace: the way through the model for the sizes that pass its guards."""

    graph: Graph
    guards: tuple[Size, ...]
    results: Nest | Output  # each Output stands for the graph's next
    example: tuple[Shape, ...]  # sizes that it takes
    ending: str | None = None  # the sigmoid or softmax that the main output comes from


@dataclass(frozen=True, eq=False)
class Form:
    """One way to call the model."""

    arguments: Nest  # (args, kwargs)
    paths: tuple[Path, ...]
    sizes: SizeRule | None = None  # of the first tensor; without one, the paths alone say what is accepted


@dataclass(frozen=True, eq=False)
class Model:
    forms: tuple[Form, ...]
    opening: Opening
    keyword: str | None = None  # the name by which one image may be passed too


@dataclass(frozen=True, eq=False)
class Saved:
    model: Model
    preprocess: Preprocess
    classes: tuple[str, ...] | None = None
    palette: tuple[Colour, ...] = DEFAULT_PALETTE
    calibration: Calibration | None = None
