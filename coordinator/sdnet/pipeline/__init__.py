"""From `Options` to pictures. A request is a list of tasks, and a task is a list of stages."""

from sdnet.pipeline.pipeline import Pipeline, generate, upscale
from sdnet.pipeline.request import Request
from sdnet.pipeline.result import Picture, Result

__all__ = [
    "Picture",
    "Pipeline",
    "Request",
    "Result",
    "generate",
    "upscale",
]
