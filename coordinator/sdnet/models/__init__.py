"""Turning the files that people have into networks with weights."""

from sdnet.files.errors import ModelError
from sdnet.models.model import DEFAULT_MODEL, PREDICTIONS, Embedding, Family, LoraReport, Model
from sdnet.models.synthetic import synthetic_controlnet, synthetic_model
from sdnet.networks import ControlNet

__all__ = [
    "DEFAULT_MODEL",
    "PREDICTIONS",
    "ControlNet",
    "Embedding",
    "Family",
    "LoraReport",
    "Model",
    "ModelError",
    "synthetic_controlnet",
    "synthetic_model",
]
