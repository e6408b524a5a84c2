"""Built-in models, as ordinary PyTorch modules, and the loading of models by name, folder or file."""

from fastseg.models.convolutional import convolutionalize
from fastseg.models.fcn import VOC_CLASSES, FCN8s, FCN8sAtOnce, FCN16s, FCN32s
from fastseg.models.fcn_trunks import FCN32sAlexNet, FCN32sGoogLeNet
from fastseg.models.saliency import Saliency, SaliencyHead
from fastseg.models.street import StreetLabels
from fastseg.models.unpooling import DeconvNet, SegNet

__all__ = [
    "VOC_CLASSES",
    "DeconvNet",
    "FCN8s",
    "FCN8sAtOnce",
    "FCN16s",
    "FCN32s",
    "FCN32sAlexNet",
    "FCN32sGoogLeNet",
    "Saliency",
    "SaliencyHead",
    "SegNet",
    "StreetLabels",
    "convolutionalize",
]
