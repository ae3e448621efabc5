"""Turning the files that people have into networks with weights."""

from sdnet.files.containers import SUFFIXES
from sdnet.files.errors import ModelError
from sdnet.files.progress import Progress
from sdnet.models.controlnets import load_controlnet
from sdnet.models.embeddings import load_embedding
from sdnet.models.loading import load_model
from sdnet.models.loras import with_loras
from sdnet.models.model import DEFAULT_MODEL, PREDICTIONS, Embedding, Family, LoraReport, Model
from sdnet.models.synthetic import synthetic_controlnet, synthetic_model
from sdnet.networks import ControlNet

__all__ = [
    "DEFAULT_MODEL",
    "PREDICTIONS",
    "SUFFIXES",
    "ControlNet",
    "Embedding",
    "Family",
    "LoraReport",
    "Model",
    "ModelError",
    "Progress",
    "load_controlnet",
    "load_embedding",
    "load_model",
    "synthetic_controlnet",
    "synthetic_model",
    "with_loras",
]
