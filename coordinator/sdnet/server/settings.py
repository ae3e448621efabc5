"""A1111's options, as the defaults for every request."""

from __future__ import annotations

import copy
import os
from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace
from functools import cache
from typing import Any

from sdnet.files.sources import DEMO
from sdnet.foreign import api
from sdnet.foreign.fields import warn_unfollowed
from sdnet.lookup.models_folder import ModelsFolder
from sdnet.options import DEFAULT_MODEL, FIELDS, MODEL_FILES, UPSCALE, FileName, Options
from sdnet.options.expansion import relevant
from sdnet.server.schemas import FILLS, Img2Img
from sdnet_proto.errors import SdnetError

# A1111's fields whose defaults differ from sdnet's, by the flags that can change them.
_MASK_FIELDS = {
    "only-masked": "inpaint_full_res",
    "only-masked-padding": "inpaint_full_res_padding",
}
_MAX_MODULES = 16


def first_model(library: ModelsFolder) -> str | None:
    """The name of the first model that is listed, not counting the demo."""
    return next((name for name, path in library.listing("model").items() if path != DEMO), None)


def image_encoders_for(adapters: Iterable[FileName], library: ModelsFolder) -> tuple[str, ...]:
    """The encoders that suit these IP-Adapters. An adapter may need none, so the pipeline says if one is lacking."""
    found = (library.image_encoder_for(os.fspath(adapter)) for adapter in adapters)
    return tuple(dict.fromkeys(filter(None, found)))


class Settings:
    """The defaults for every request. They last until the server stops."""

    def __init__(self, base: Options, library: ModelsFolder, flags: Collection[str] = ()) -> None:
        """`flags` are those that were given for `base`. If it has no model, the first that is listed stands in."""
        self.options = base
        self.library = library
        self._base = base
        self._flags = flags

    def for_request(self) -> Settings:
        """Return a copy that lists each kind of file once, however many files the request names."""
        settings = copy.copy(self)
        library = settings.library = copy.copy(self.library)
        library.listing = cache(library.listing)  # type: ignore[method-assign]
        library.find = cache(library.find)  # type: ignore[method-assign]
        return settings

    def keep_default_model(self) -> None:
        """Make the model that stands in the default, so that one which arrives later does not take its place."""
        if self._lacks_model(self.options):
            self.update({})

    def _lacks_model(self, options: Options) -> bool:
        """`Options` has SD 1.5's hub id for its default, and no request may start a download."""
        return options.main_file == DEFAULT_MODEL and DEFAULT_MODEL not in self.library.listing("model").values()

    def describe(self) -> dict[str, Any]:
        options = self.overridden({})
        model = "" if self._lacks_model(options) else self.library.name_of("model", options.main_file)
        chosen_vae = options.vae and not options.llm  # or a client would post it back with another family's model
        return {
            "sd_model_checkpoint": model,
            "sd_vae": self.library.name_of("VAE", str(options.vae)) if chosen_vae else "Automatic",
            "CLIP_stop_at_last_layers": options.clip_skip or 1,
            "randn_source": "NV" if options.rng == "cuda" else "CPU",
            "eta_noise_seed_delta": options.eta_noise_seed_delta,
            "samples_format": "png",
        }

    def overridden(self, given: Mapping[str, Any]) -> Options:
        """Return the defaults with `given` applied. A name that is not in the library is refused."""
        found = api.translate_settings(given)
        changes: dict[str, Any] = {}
        modules = given.get("forge_additional_modules") or []
        vae = str(given.get("sd_vae") or "")
        if not isinstance(modules, list) or len(modules) > _MAX_MODULES:
            raise SdnetError(f"forge_additional_modules must be a list of names, {_MAX_MODULES} at most")
        model = given.get("sd_model_checkpoint")
        if not model and self._lacks_model(self.options):
            model = first_model(self.library)
        if model or modules:
            model = self.library.find("model", str(model)) if model else self.options.main_file
            changes = self._files_of(model, [self.library.find_module(str(name)) for name in modules])
        if vae.lower() not in ("", "automatic", "auto", "none"):
            changes["vae"] = self.library.find("VAE", vae)
        elif vae and not changes.get("llm", self.options.llm):
            changes["vae"] = None if vae.lower() == "none" or self._base.llm else self._base.vae
        warn_unfollowed(found.unfollowed)
        # Looked up each time, because the folder may be made while the server runs.
        changes["wildcards_dir"] = self._base.wildcards_dir or self.library.folder("wildcards")
        return self.options.updated(changes | found.given | {"models_dir": self.library.root})

    def applicable(self, options: Options) -> Options:
        """Drop the defaults that are for another kind of request, and would make this one an error."""
        if relevant(options).mode != UPSCALE and self._lacks_model(options):
            raise SdnetError(
                "the server has no model yet",
                field="model",
                remedy="press “Get a model”, or choose demo",
                usage="get one on its web page, or run `sdnet pull klein` on its machine, or ask for the model 'demo'",
            )
        idle = []
        if not options.has_mask:
            idle.append("only_masked")
        if not options.ip_adapter_image:
            idle += ["ip_adapter", "clip_vision"]
        if options.has_mask or options.ref_image:
            idle.append("tiled")
        unchanged = [name for name in idle if getattr(options, name) == getattr(self._base, name)]
        return replace(options, **{name: FIELDS[name].default for name in unchanged})

    def with_mask_defaults(self, request: Img2Img) -> Img2Img:
        unset = {flag: name for flag, name in _MASK_FIELDS.items() if name not in request.model_fields_set}
        given = {
            name: getattr(self._base, flag.replace("-", "_")) for flag, name in unset.items() if flag in self._flags
        }
        if "mask-fill" in self._flags and "inpainting_fill" not in request.model_fields_set:
            given["inpainting_fill"] = FILLS.index(self._base.mask_fill.partition(":")[0])
        return request.model_copy(update=given)

    def _files_of(self, model: str, preferred: list[str]) -> dict[str, Any]:
        """A transformer brings its own VAE, while whole checkpoints share the one that was chosen."""
        base = {name: getattr(self._base, name) for name in MODEL_FILES}
        is_base = os.path.abspath(model) == os.path.abspath(self._base.main_file)
        given = filter(None, map(base.get, ("llm", "llm_vision", "vae")))
        found = self.library.companions(model, [*preferred, *given])
        if is_base and (base["llm"] or base["diffusion_model"]):
            return base | {name: path for name, path in found.items() if path in preferred or not base[name]}
        vaes = [path for path in preferred if path in self.library.listing("VAE").values()]
        shared = {"vae": next(iter(vaes), None if self.options.llm else self.options.vae), "taesd": base["taesd"]}
        return dict.fromkeys(MODEL_FILES) | {"model": model} | (found or shared)

    def update(self, given: Mapping[str, Any]) -> None:
        self.options = self.for_request().overridden(given)
