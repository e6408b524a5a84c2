"""What running a private copy of a model shows: the sizes that it takes, and how it starts and ends."""

from fastseg.probe.ending import main_output
from fastseg.probe.opening import Opening, opening
from fastseg.probe.shapes import Outcome, Probe
from fastseg.probe.snapshot import snapshot

__all__ = ["Opening", "Outcome", "Probe", "main_output", "opening", "snapshot"]
