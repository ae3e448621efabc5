"""Reads the pictures of the IP-Adapters, and fits them to what each adapter sees."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

from sdnet import pictures
from sdnet.families import Model
from sdnet.families.interface import ImagePrompt
from sdnet.files.errors import about_option
from sdnet.options import Options
from sdnet.pipeline.model_cache import ModelCache


class ImagePrompts(NamedTuple):
    prompts: tuple[ImagePrompt, ...]  # one for each adapter
    settled: Mapping[str, Any]  # the options that give the same prompts again, for the picture's record


def read_image_prompts(options: Options, model: Model, models: ModelCache) -> ImagePrompts:
    prompts = []
    for use in options.ip_adapters:
        with about_option("ip_adapter_image"):
            read = [pictures.read_picture(each, "IP-Adapter image") for each in use.images]
        prompts.append(ImagePrompt(tuple(map(model.fit_image_prompt, read))))
    fitted = tuple(picture for prompt in prompts for picture in prompt.pictures)
    return ImagePrompts(tuple(prompts), {"ip_adapter_image": fitted})
