"""Stable Diffusion 1.x, 2.x and XL, with their ControlNets, IP-Adapters, LoRAs and textual inversions."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping, Sequence

from sdnet.families.binding import ModelPart
from sdnet.families.interface import Family, FileKind, ModelFiles
from sdnet.families.kinds import kind_of, pipeline_class
from sdnet.families.sd.configs import unet_version
from sdnet.families.sd.controlnet import controlnet_made_for
from sdnet.families.sd.embeddings import embedding_version
from sdnet.families.sd.ip_adapter import image_encoder_for
from sdnet.families.sd.loading import UNET_PREFIXES, load
from sdnet.families.sd.loras import possible_versions
from sdnet.families.sd.model import SdModel
from sdnet.families.sd.names import unet_tensors
from sdnet.families.sd.synthetic import PUBLISHED, synthetic_model
from sdnet.families.sd.versions import TEXT_WIDTHS, Version
from sdnet.files.sources import Folder, Settings, Source, UnsuitableFolder, named_parts
from sdnet.files.tensors import under_first


class StableDiffusion(Family):
    names = tuple(map(str, Version))
    synthetic_names = tuple(PUBLISHED)

    def folder_parts(self, folders: Collection[str], index: Settings | None) -> Mapping[str, bool]:
        name = pipeline_class(index or {})
        unnamed_and_empty = index is not None and not (folders or name)
        if not ("unet" in folders or unnamed_and_empty or re.match(r"StableDiffusion(?!3)", name)):
            return {}
        if "unet" in folders and "text_encoder_2" in folders and "text_encoder" not in folders:
            raise UnsuitableFolder(
                "is the SDXL refiner, an architecture that sdnet lacks", remedy="use an SDXL base model"
            )
        second = {"text_encoder_2": True} if "text_encoder_2" in {*folders, *named_parts(index or {})} else {}
        return {"text_encoder": True, **second, "unet": True, "vae": False}

    def recognises(self, files: ModelFiles) -> bool:
        source = files.denoiser("unet")
        if isinstance(files.source, Folder) and not files.diffusion_model:
            return source is not None
        return source is not None and kind_of(source.file.tensors) is FileKind.MODEL

    def load(self, files: ModelFiles) -> SdModel:
        return load(files)

    def made_for(self, source: Source, kind: FileKind) -> str | None:
        tensors = source.file.tensors
        if kind is FileKind.MODEL:
            return str(unet_version(ModelPart(source.shown, unet_tensors(under_first(tensors, UNET_PREFIXES)))))
        if kind is FileKind.CONTROLNET:
            return controlnet_made_for(source)
        if kind is FileKind.LORA:
            return " or ".join(sorted(possible_versions(source)))
        if kind is FileKind.IP_ADAPTER:
            widths = (tensor.shape[-1] for name, tensor in tensors.items() if "to_k_ip" in name and tensor.shape)
            return TEXT_WIDTHS.get(next(widths, 0))
        return embedding_version(tensors) if kind is FileKind.EMBEDDING else None

    def image_encoder_for(self, adapter: Source, offered: Sequence[Source]) -> Source | None:
        return image_encoder_for(adapter, offered)

    def synthetic(self, name: str, quantise: str = "") -> SdModel:
        return synthetic_model(name, quantise)


FAMILY = StableDiffusion()
