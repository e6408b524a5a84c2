"""The models that `--model` knows by name."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fastseg.errors import ModelError
from fastseg.models.card import ModelCard
from fastseg.models.fcn import VGGFCN, VOC_CLASSES, FCN8s, FCN8sAtOnce, FCN16s, FCN32s
from fastseg.models.fcn_trunks import FCN32sAlexNet, FCN32sGoogLeNet
from fastseg.models.saliency import Saliency
from fastseg.models.street import StreetLabels
from fastseg.models.unpooling import DeconvNet, SegNet
from fastseg.preprocess import Preprocess


@dataclass(frozen=True)
class Choices:
    """The flags that shape a built-in model."""

    num_classes: int | None = None
    encoder: str | None = None
    encoder_weights: str | None = None
    decoder_channels: Sequence[int] | None = None

    def allow(self, name: str, allowed: Sequence[str] = ()) -> None:
        """A flag must not be ignored quietly."""
        for choice in fields(self):
            if getattr(self, choice.name) is not None and choice.name not in allowed:
                raise ModelError(f"--{choice.name.replace('_', '-')} does not apply to the model {name}")


class Order(NamedTuple):
    name: str
    choices: Choices
    state: Mapping[str, Any] | None  # the weights that will be loaded into it
    need_trained: bool


class Entry(NamedTuple):
    build: Callable[[Order], tuple[nn.Module, ModelCard]]
    class_bias: str  # the weight that tells the number of classes
    takes: tuple[str, ...] = ()  # of the choices, beside num_classes
    published: bool = False  # trained weights can be downloaded


def _own(kind: Callable[..., nn.Module], order: Order) -> tuple[nn.Module, ModelCard]:
    classes = [order.choices.num_classes] if order.choices.num_classes else []
    if order.state is None:
        model = kind(*classes)
    else:
        with torch.device("meta"):  # drawing a VGG's random weights takes longer than loading its real ones
            model = kind(*classes)
        model.to_empty(device="cpu")
    is_voc = isinstance(model, VGGFCN) and model.score_fr.out_channels == len(VOC_CLASSES)
    return model, ModelCard(Preprocess.of(model), VOC_CLASSES if is_voc else None)


def _torchvision(order: Order) -> tuple[nn.Module, ModelCard]:
    from torchvision.models import get_model, get_model_weights

    if order.state is None and not order.choices.num_classes:
        coco = get_model_weights(order.name).DEFAULT
        model = get_model(order.name, weights=coco if order.need_trained else None, weights_backbone=None)
        return model, ModelCard(classes=coco.meta["categories"])
    aux_loss = any("aux_classifier" in key for key in order.state or ())
    classes = order.choices.num_classes
    return get_model(order.name, weights_backbone=None, num_classes=classes, aux_loss=aux_loss), ModelCard()


def _smp(channels_argument: str, numbers: int, order: Order) -> tuple[nn.Module, ModelCard]:
    choices, options = order.choices, dict[str, Any]()
    if channels := choices.decoder_channels:
        if len(channels) != numbers:
            raise ModelError(
                f"--decoder-channels for {order.name} takes {numbers} number{'s' * (numbers > 1)}, "
                f"not {len(channels)}"
            )
        options[channels_argument] = channels[0] if numbers == 1 else tuple(channels)
    import segmentation_models_pytorch as smp

    encoder, card = choices.encoder or "resnet34", ModelCard()
    # For a timm encoder, the tag in its name chooses the weights.
    weights = choices.encoder_weights and (encoder.startswith("tu-") or choices.encoder_weights)
    downloads = weights if order.state is None else None
    model = smp.create_model(order.name, encoder, downloads, classes=choices.num_classes or 21, **options)
    if weights:
        model.encoder.requires_grad_(False)  # tells `bench` to keep these weights
        trained_on = smp.encoders.get_preprocessing_params(encoder, choices.encoder_weights)
        preprocess = Preprocess(
            None, trained_on["mean"], trained_on["std"], order=trained_on["input_space"].lower()
        )
        card = ModelCard(preprocess if trained_on["input_range"][1] == 1 else replace(preprocess, scale=1.0))
    return model, card


def _smp_entry(channels_argument: str = "", numbers: int = 1) -> Entry:
    takes = ("encoder", "encoder_weights", *["decoder_channels"] * bool(channels_argument))
    return Entry(partial(_smp, channels_argument, numbers), "segmentation_head.0.bias", takes)


BUILT_IN = {
    **dict.fromkeys(
        [
            "fcn_resnet50",
            "fcn_resnet101",
            "deeplabv3_resnet50",
            "deeplabv3_resnet101",
            "deeplabv3_mobilenet_v3_large",
        ],
        Entry(_torchvision, "classifier.4.bias", published=True),
    ),
    "lraspp_mobilenet_v3_large": Entry(_torchvision, "classifier.low_classifier.bias", published=True),
    "fcn32s_vgg16": Entry(partial(_own, FCN32s), "score_fr.bias"),
    "fcn16s_vgg16": Entry(partial(_own, FCN16s), "score_fr.bias"),
    "fcn8s_vgg16": Entry(partial(_own, FCN8s), "score_fr.bias"),
    "fcn8s_atonce_vgg16": Entry(partial(_own, FCN8sAtOnce), "score_fr.bias"),
    "fcn32s_alexnet": Entry(partial(_own, FCN32sAlexNet), "score_fr.bias"),
    "fcn32s_googlenet": Entry(partial(_own, FCN32sGoogLeNet), "score_fr.bias"),
    "deconvnet": Entry(partial(_own, DeconvNet), "head.bias"),
    "segnet": Entry(partial(_own, SegNet), "head.bias"),
    "street_labels": Entry(partial(_own, StreetLabels), "fc2.bias"),
    "saliency": Entry(partial(_own, Saliency), "head.score.bias"),
    "pan": _smp_entry("decoder_channels"),
    "unet": _smp_entry("decoder_channels", 5),
    "unetplusplus": _smp_entry("decoder_channels", 5),
    "fpn": _smp_entry("decoder_pyramid_channels"),
    "pspnet": _smp_entry("psp_out_channels"),
    "linknet": _smp_entry(),
    "deeplabv3": _smp_entry("decoder_channels"),
    "deeplabv3plus": _smp_entry("decoder_channels"),
}


def is_built_in(name: str) -> bool:
    """A model's folder may well be called `pan` or `unet`, and then the name means the folder."""
    return name in BUILT_IN and not (Path(name) / "config.json").is_file()


def build(order: Order) -> tuple[nn.Module, ModelCard]:
    """If the order has weights, the caller must load them: until then the model's own may be anything."""
    entry, choices = BUILT_IN[order.name], order.choices
    choices.allow(order.name, ("num_classes", *entry.takes))
    if order.need_trained and order.state is None and (choices.num_classes or not entry.published):
        beyond = (
            " beyond its encoder's" if choices.encoder_weights else " for these classes" * entry.published
        )
        raise ModelError(
            f"{order.name} has no trained weights{beyond}, so its masks would be noise: give them with "
            "--weights (bench and explain need none)"
        )
    biases = (
        value for key, value in (order.state or {}).items() if f".{key}".endswith(f".{entry.class_bias}")
    )
    if not choices.num_classes and isinstance(bias := next(biases, None), Tensor):
        choices = replace(choices, num_classes=bias.numel())
    return entry.build(order._replace(choices=choices))
