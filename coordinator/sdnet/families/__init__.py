"""The families of models, one in each folder, and the code that they share. docs/extending.md says how to add one."""

from sdnet.families.interface import Canvas, Defaults, Family, LatentSpace, Model, ModelFiles, Moment, Prompts
from sdnet.families.loading import load_model
from sdnet.families.registry import families, register
from sdnet.files.errors import ModelError

__all__ = [
    "Canvas",
    "Defaults",
    "Family",
    "LatentSpace",
    "Model",
    "ModelError",
    "ModelFiles",
    "Moment",
    "Prompts",
    "families",
    "load_model",
    "register",
]
