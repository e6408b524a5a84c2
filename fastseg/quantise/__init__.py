"""Calibration: from a few frames to the scales of `precision="int8"`."""
