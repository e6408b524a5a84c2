"""A compiled model against labels, beside eager PyTorch."""

from fastseg.evaluation.pairing import Dataset
from fastseg.evaluation.report import Report
from fastseg.evaluation.scoring import evaluate, score
from fastseg.evaluation.tasks import Settings

__all__ = ["Dataset", "Report", "Settings", "evaluate", "score"]
