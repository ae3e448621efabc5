"""Loads a textual inversion."""

from __future__ import annotations

import numpy as np

from sdnet.files.errors import ModelError, damaged
from sdnet.files.progress import silent
from sdnet.files.tensors import Tensor, Tensors, under
from sdnet.models.kinds import Kind, expect, refuse_family
from sdnet.models.model import Embedding, Family, Model
from sdnet.models.sources import Name, open_part

MAX_VECTORS = 1024  # the longest in use have about 75

_FAMILIES = {(768,): Family.SD1, (1024,): Family.SD2, (768, 1280): Family.SDXL, (1280,): Family.SDXL}


def load_embedding(path: Name, model: Model) -> Embedding:
    """It is named after its file. One that does not suit `model` raises ModelError."""
    source = open_part(path, "textual inversion", "", silent)
    expect(source.shown, source.file, Kind.EMBEDDING, model=model)
    tensors = _vectors(source.file.tensors)
    if not tensors or not all(tensor.shape and tensor.size for tensor in tensors):
        raise damaged(source.file.path, "it holds no vectors")

    widths = tuple(tensor.shape[-1] for tensor in tensors)
    wanted = tuple(encoder.config.width for encoder in model.text_encoders)
    if widths != wanted:
        family = _FAMILIES.get(widths, Family.SDXL if len(widths) == 2 else None)
        detail = f"its vectors are {' and '.join(map(str, widths))} wide, not {' and '.join(map(str, wanted))}"
        refuse_family(source.shown, Kind.EMBEDDING, family, model, detail)
    counts = {tensor.size // tensor.shape[-1] for tensor in tensors}
    if max(counts) > MAX_VECTORS:
        raise ModelError(
            f"{source.shown} has {max(counts):,} vectors, and a textual inversion may have {MAX_VECTORS:,}"
        )
    if len(counts) > 1:
        raise damaged(source.file.path, "it has more vectors for one text encoder than for the other")
    vectors = tuple(tensor.floats().reshape(-1, tensor.shape[-1]) for tensor in tensors)
    if not all(np.isfinite(rows).all() for rows in vectors):
        raise damaged(source.file.path, "some of its values are not finite")
    return Embedding(source.label, vectors)


def _vectors(tensors: Tensors) -> list[Tensor]:
    if halves := [tensors[name] for name in ("clip_l", "clip_g") if name in tensors]:
        return halves
    if "emb_params" in tensors:
        return [tensors["emb_params"]]
    return list((under(tensors, "string_to_param.") or tensors).values())[:1]
