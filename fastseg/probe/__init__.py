"""What running a private copy of a model shows: the sizes that it takes, and how it starts and ends."""

from fastseg.probe.ending import main_output
from fastseg.probe.module import ModuleProbe
from fastseg.probe.opening import Opening, opening
from fastseg.probe.rule import Sides, SizeRule, size_rule
from fastseg.probe.shapes import Outcome, Probe
from fastseg.probe.snapshot import snapshot

__all__ = [
    "ModuleProbe",
    "Opening",
    "Outcome",
    "Probe",
    "Sides",
    "SizeRule",
    "main_output",
    "opening",
    "size_rule",
    "snapshot",
]
