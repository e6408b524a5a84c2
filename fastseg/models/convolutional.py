"""`convolutionalize`: a classifier of whole images as a model that gives a map for each class."""

import warnings
from collections import OrderedDict
from typing import Any

import torch
from torch import Tensor, fx, nn

from fastseg.errors import InputError, ModelError, one_line
from fastseg.ir import Pair
from fastseg.models.layers import pad_to
from fastseg.models.outline import hollow_values, outline
from fastseg.models.sliding import Sliding, SlidingPool
from fastseg.preprocess import Preprocess
from fastseg.probe import main_output, snapshot

LIKELY_SIDES = (224, *range(4, 513, 4))
TOLERANCE = 1e-3  # of the largest score


class ClassMaps(nn.Module):
    """N x C x H x W to N x classes x h x w. An input smaller than `least` is padded to that."""

    def __init__(self, layers: nn.Module, least: Pair | None, preprocess: Preprocess | None) -> None:
        super().__init__()
        self.layers, self.least, self.preprocess = layers, least, preprocess

    def forward(self, x: Tensor) -> Tensor:
        return self.layers(pad_to(x, self.least) if self.least else x)


def convolutionalize(classifier: nn.Module, size: Pair | None = None, *, pool: bool = True) -> ClassMaps:
    """A copy of `classifier`, in evaluation mode, that scores each window of an image of any size.

    Dense layers become convolutions, and the last global pool slides. On an input of `size` the maps are
    1 x 1 and hold the classifier's own scores, which is checked. Raises ModelError if that cannot be done.

    Args:
        size: The (height, width) that it was trained on. By default a timm model's own, else 224 x 224, else
            the smallest square that it accepts, in steps of 4 up to 512.
        pool: False leaves the global pool out, so that each cell is scored alone. Those maps are sharper.
    """
    if not isinstance(classifier, nn.Module):
        raise InputError(f"the classifier must be a torch.nn.Module, not {type(classifier).__name__}")
    timm_settings = getattr(classifier, "pretrained_cfg", {})
    size = Preprocess(size).size or tuple(timm_settings.get("input_size", ())[1:]) or None
    model = nn.Sequential(OrderedDict(classifier=snapshot(classifier, "cpu"))).eval()
    try:
        with torch.no_grad(), warnings.catch_warnings(action="ignore"):
            layers, least = _converted(model, _input_shape(model, size))
    except Exception as error:
        raise ModelError(f"cannot convolutionalize {type(classifier).__name__}: {one_line(error)}") from error
    for layer in layers.modules():
        if isinstance(layer, SlidingPool) and not pool:
            layer.window = (1, 1)
    normalising = {key: timm_settings[key] for key in ("mean", "std") if key in timm_settings}
    maps = ClassMaps(layers, least, Preprocess(**normalising) if normalising else None)
    return maps.to(next(classifier.parameters(), torch.empty(0))).requires_grad_().eval()


def _input_shape(model: nn.Module, size: Pair | None) -> tuple[int, int, int]:
    first = next((layer for layer in model.modules() if isinstance(layer, nn.Conv2d)), None)
    hollow, causes = snapshot(model, "meta"), []
    for height, width in [size] if size else zip(LIKELY_SIDES, LIKELY_SIDES, strict=True):
        for channels in [first.in_channels] if first else [3, 1]:
            try:
                scores = main_output(hollow(torch.empty(2, channels, height, width, device="meta")))
            except Exception as error:
                if "meta" in str(error):
                    raise ModelError(
                        f"it needs the values of a tensor, as a branch on them does ({one_line(error)})"
                    ) from error
                causes.append(f"at {height} x {width} it fails ({one_line(error)})")
                continue
            if len(scores) == 2 and scores.numel() == 2 * scores.shape[1:2].numel():
                return channels, height, width
            causes.append(f"two images of {height} x {width} give {tuple(scores.shape)}, not 2 x classes")
            if len(scores) == 2:
                raise ModelError(causes[-1])
    raise ModelError(f"it needs the size= that it was trained on; {causes[0]}")


def _converted(model: nn.Module, shape: tuple[int, int, int]) -> tuple[fx.GraphModule, Pair | None]:
    x = torch.randn(1, *shape, generator=torch.Generator().manual_seed(0))
    expected = main_output(model(x.clone())).flatten()
    graph = outline(model, (2, *shape))
    graph.output_node().args = (main_output(graph.output_node().args[0]),)
    values = hollow_values(model, graph, (2, *shape))

    def has_effect(node: fx.Node) -> bool:
        in_place = any(
            isinstance(values[x], Tensor) and values[x] is values[node] for x in node.all_input_nodes
        )
        return in_place or node.op in ("placeholder", "output")

    graph.eliminate_dead_code(has_effect)
    sliding = Sliding(model, graph, values)
    graph.eliminate_dead_code(has_effect)
    _check_maps(hollow_values(model, graph, (3, shape[0], 3 * shape[1], 4 * shape[2])), graph, len(expected))
    layers = fx.GraphModule(model, graph).eval()
    actual = layers(x).flatten()
    if (
        actual.shape != expected.shape
        or not (actual - expected).abs().max() <= TOLERANCE * expected.abs().max()
    ):
        raise ModelError(
            "as convolutions its last layers give other scores, so one of them is of an unknown kind"
        )
    return layers, shape[1:] if sliding.needs_full_size else None


def _check_maps(values: dict[fx.Node, Any], graph: fx.Graph, classes: int) -> None:
    """On a batch of three large images."""
    shape = tuple(values[graph.output_node()].shape)
    if len(shape) != 4 or shape[:2] != (3, classes) or 1 in shape[2:]:
        raise ModelError(f"it has no pool or flattening that can slide: larger images give {shape}, not maps")
