"""A small detector of overlapping shapes, and the scenes that it was trained on."""

from pathlib import Path

DETECTOR = Path(__file__).with_name("shapes.onnx")
