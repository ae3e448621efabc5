"""From `Options` to pictures: files, prompts, guidance and sampling, over a `Cluster` that runs the networks."""

from sdnet.pipeline.pipeline import Pipeline, generate, upscale
from sdnet.pipeline.prepare import Prepared
from sdnet.pipeline.reproducing import options_from_picture
from sdnet.pipeline.result import Picture, Result

__all__ = [
    "Picture",
    "Pipeline",
    "Prepared",
    "Result",
    "generate",
    "options_from_picture",
    "upscale",
]
