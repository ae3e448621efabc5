"""The few of A1111's options that mean something here. Clients post the whole object back, so the rest is ignored."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any

from sdnet.options import Options
from sdnet.server.library import Library


class Settings:
    """The defaults for every request. They last until the server stops."""

    def __init__(self, base: Options, library: Library) -> None:
        self.options, self.library = base, library
        self._base = base

    def describe(self) -> dict[str, Any]:
        options = self.options
        return {
            "sd_model_checkpoint": self.library.name_of("model", os.fspath(options.model)),
            "sd_vae": self.library.name_of("VAE", os.fspath(options.vae)) if options.vae else "Automatic",
            "CLIP_stop_at_last_layers": options.clip_skip or 1,
            "randn_source": "NV" if options.rng == "cuda" else "CPU",
            "samples_format": "png",
        }

    def overridden(self, given: Mapping[str, Any]) -> Options:
        """The defaults with `given` applied. A name that is not in the library is refused."""
        changes: dict[str, Any] = {}
        if model := given.get("sd_model_checkpoint"):
            changes["model"] = self.library.find("model", str(model))
        if vae := given.get("sd_vae"):
            own = {"automatic": self._base.vae, "auto": self._base.vae, "none": None}
            changes["vae"] = own[key] if (key := str(vae).lower()) in own else self.library.find("VAE", str(vae))
        if skip := given.get("CLIP_stop_at_last_layers"):
            changes["clip_skip"] = None if skip == 1 else skip
        if source := given.get("randn_source"):
            changes["rng"] = "cpu" if str(source).upper() == "CPU" else "cuda"
        # Looked up each time, because the folders may be made while the server runs.
        changes["lora_model_dir"] = self._base.lora_model_dir or self.library.folder("LoRA")
        changes["embd_dir"] = self._base.embd_dir or self.library.folder("embedding")
        return self.options.updated(changes)

    def update(self, given: Mapping[str, Any]) -> None:
        self.options = self.overridden(given)
