"""`--from`: the options that draw a picture again, whichever tool drew it."""

from __future__ import annotations

import json
import logging
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path, PureWindowsPath
from typing import Any

from sdnet import pictures
from sdnet.families.kinds import Kind, kind_of
from sdnet.files.containers import SUFFIXES, open_tensors
from sdnet.files.sources import DEMO
from sdnet.foreign import comfyui, parameters
from sdnet.foreign.comfyui_nodes import WorkflowError
from sdnet.foreign.fields import Translation, warn_unfollowed
from sdnet.option_parts import CONTROL_FLAGS, flag_of
from sdnet.options import DEFAULT_MODEL, UPSCALERS, OptionError, Options, PictureSource, option_name
from sdnet.pictures import Parameters, PictureError
from sdnet.pictures.metadata import MAX_PARAMETERS, read_texts
from sdnet.pipeline.models_folder import ModelsFolder
from sdnet.pipeline.naming import KINDS, files_of, folder_of, with_files_found
from sdnet.pipeline.record import PICTURES, PROMPTS, recorded
from sdnet.text import dialects, named_files, wildcards
from sdnet.text_files import as_text
from sdnet_proto.errors import SdnetError

log = logging.getLogger(__name__)

_HUB_ID = re.compile(r"[\w.-]+/.+")  # a recorded path is absolute
_SET_BY_PRESET = ("sampling-method", "scheduler", "steps", "cfg-scale", "eta", "sigmas")
_COLUMNS = (*PICTURES, *map(flag_of, (*CONTROL_FLAGS.values(), *KINDS)), "lora")
_MODULE_FLAGS = {Kind.VAE: "vae", Kind.LLM: "llm", Kind.VISION: "llm-vision", Kind.TEXT_ENCODER: "clip-l"}
# By the text chunk that they write, or by a word in it.
_OTHER_TOOLS = {
    "invokeai_metadata": "InvokeAI",
    "sd-metadata": "InvokeAI",
    "fooocus_scheme": "Fooocus",
    "sui_image_params": "SwarmUI",
    "NovelAI": "NovelAI",
    "Draw Things": "Draw Things",
}


def options_from_picture(
    source: PictureSource, changes: Mapping[str, Any] | None = None, folders: Mapping[str, Any] | None = None
) -> Options:
    """For a picture, a text file of parameters or a workflow, with `changes` as `Options.updated` takes them.

    `folders` are flags such as models-dir that say where to look, and are not meant to change a picture.
    """
    changes = {flag_of(option_name(key)): value for key, value in (changes or {}).items()}
    name = os.fspath(source) if isinstance(source, str | os.PathLike) else "the picture"
    texts, record = _read(source)
    folders = {flag: folder for flag, folder in (folders or {}).items() if flag not in changes}
    finder = _Finder(name, folders | changes)
    try:
        if record is None:
            given = finder.with_files(_translated(texts, name, changes))
        else:
            given = recorded(source, record, name, changes)
        given |= {flag: wildcards.escaped(given[flag]) for flag in PROMPTS if isinstance(given.get(flag), str)}
        outdated = set(_outdated(given, changes))
        given = {flag: value for flag, value in given.items() if flag not in outdated}
        # A flag stands in before anything is checked, since it may be there to mend a setting.
        stand_ins = (flag for flag in changes if flag in given and (flag not in _COLUMNS or given[flag] is None))
        options = Options.from_dict(given | {flag: changes[flag] for flag in stand_ins if flag not in PROMPTS})
    except (OptionError, WorkflowError) as problem:
        raise PictureError(f"the settings in {name} cannot be used: {problem}") from None
    if record is None:
        return options.updated(folders | changes)
    options = finder.with_moved_files(options)
    unset = {flag: folder for flag, folder in folders.items() if getattr(options, option_name(flag)) is None}
    if changes.keys() & {*PROMPTS, "vary"} or given.keys() & {"embd-dir", "models-dir"}:
        return options.updated(unset | changes)
    return _without_inversions(options.updated(unset | changes), changes)


def _without_inversions(options: Options, changes: Mapping[str, Any]) -> Options:
    """The picture was drawn with no folder of them, so a word that now names one must stay a word."""
    options = with_files_found(options)
    needs_loras = not options.lora_model_dir and "<" in options.prompt
    loras = folder_of(options).folder("LoRA") if needs_loras else options.lora_model_dir
    return replace(options, models_dir=None, embd_dir=changes.get("embd-dir"), lora_model_dir=loras)


def _outdated(given: Mapping[str, Any], changes: Mapping[str, Any]) -> Iterator[str]:
    if "preset" in changes:
        yield from _SET_BY_PRESET
    if "steps" in changes or "scheduler" in changes:
        yield "sigmas"
    if "prompt" in changes and given.get("prompt-syntax") == dialects.FIRST_RELEASE:
        yield "prompt-syntax"


def _read(source: PictureSource) -> tuple[dict[str, str], dict[str, Any] | None]:
    """Its texts by their names, and sdnet's own record."""
    try:
        text, record = pictures.read_metadata(source)
    except PictureError:
        text = _text_in(source)
        if text.lstrip().startswith("{") and '"inputs"' in text:
            return {"prompt": text}, None
        if re.search(r"\b(Steps|Seed): -?\d", text):
            return {"parameters": text}, None
        if text.strip() and str(source).lower().endswith((".txt", ".json")):
            raise PictureError(
                f"{source!s} holds neither a ComfyUI workflow nor a line such as 'Steps: 20, Seed: 1'; "
                "for a prompt alone, use --prompt-file"
            ) from None
        raise
    return {} if record else read_texts(source) | {"parameters": text or ""}, record


def _text_in(source: PictureSource) -> str:
    """Empty unless it is a text file."""
    with suppress(OSError, ValueError):
        if isinstance(source, str | os.PathLike) and os.path.isfile(source):
            with open(source, "rb") as file, as_text(file) as text:
                return text.read(8 * MAX_PARAMETERS).replace("\xa0", " ")  # as a web page has its spaces
    return ""


def _translated(texts: Mapping[str, str], name: str, changes: Mapping[str, Any]) -> Translation:
    is_json = texts["parameters"].lstrip().startswith('{"') if "parameters" in texts else True
    stated = Parameters.parse(texts.get("parameters", ""))
    is_comfy = "comfy" in stated.settings.get("Version", "").lower()  # its nodes that save for picture sites write both
    if stated.settings.keys() & {"Steps", "Seed"} and not (is_comfy and "prompt" in texts):
        return parameters.translate(stated, changes)
    if workflow := texts.get("prompt") or texts.get("workflow"):
        try:
            nodes = json.loads(workflow)
        except (ValueError, RecursionError):
            raise PictureError(f"the ComfyUI workflow in {name} is damaged") from None
        nodes = nodes.get("prompt", nodes) if isinstance(nodes, dict) else {}  # as it is posted to ComfyUI
        return comfyui.translate(nodes if isinstance(nodes, dict) else {}, changes)
    if stated.settings and not is_json:
        return parameters.translate(stated, changes)
    everything = " ".join((*texts, *texts.values()))
    if tool := next((tool for sign, tool in _OTHER_TOOLS.items() if sign in everything), None):
        raise PictureError(f"{name} was drawn by {tool}, whose settings sdnet does not read; give them as flags")
    raise PictureError(
        f"{name} does not say how it was drawn; editors and chat programs strip that. "
        "To start from its pixels, use --init-img"
    )


class _Finder:
    """Looks for files by their names alone, so that a picture from elsewhere cannot point at any other."""

    def __init__(self, picture: str, changes: Mapping[str, Any]) -> None:
        self._picture, self._changes = picture, changes
        model = changes.get("model") or changes.get("diffusion-model") or "."
        self._folders = [Path(), Path(picture).parent, Path(model).parent]
        self._folders += [Path(changes[flag]) for flag in ("lora-model-dir", "upscalers-dir") if changes.get(flag)]
        own = Options.from_dict({flag: value for flag, value in changes.items() if flag.endswith("-dir")})
        self._models = ModelsFolder(Path(own.models_dir) if own.models_dir else None, flags=own)

    def find(self, name: str, *kinds: str) -> str | None:
        if name == DEMO or ("upscaler" in kinds and name.startswith("Latent")):
            return name
        for kind in kinds:
            for spelling in (name, PureWindowsPath(name).name):
                with suppress(SdnetError):
                    return self._models.find(kind, spelling)
        candidates = (
            folder / (PureWindowsPath(name).name + end) for folder in self._folders for end in ("", *SUFFIXES)
        )
        return next((str(path) for path in candidates if os.path.isfile(path)), None)

    def with_moved_files(self, options: Options) -> Options:
        """For sdnet's own record. A file that has moved, or is on another machine, is looked for by its name."""

        def found(kind: str, name: Any) -> Any:
            if name in (None, DEMO, *UPSCALERS) or os.path.exists(name) or _HUB_ID.fullmatch(name):
                return name
            if match := self.find(name, kind):
                log.info("using %s for %s", match, name)
            return match or name

        files = files_of(options, found)
        files |= {name: None for name in ("models_dir", "lora_model_dir", "embd_dir") if self._is_gone(options, name)}
        return replace(options, **files)

    def _is_gone(self, options: Options, name: str) -> bool:
        """A recorded folder that is not here, and that the picture can do without."""
        folder, flag = getattr(options, name), flag_of(name)
        if not folder or os.path.isdir(folder) or not (self._models.root or name == "models_dir"):
            return False
        if not self._models.root:
            log.warning("the picture's --%s %s is not here, so its textual inversions would be text", flag, folder)
        return True

    def with_files(self, found: Translation) -> dict[str, Any]:
        """For another tool's names. Warns of all that the picture is drawn without."""
        given, changes = found.given, self._changes
        if "diffusion-model" in changes or ("model" in changes and "diffusion-model" in given):
            given |= {"model": DEFAULT_MODEL, "diffusion-model": None}
        for option, kind in KINDS.items():
            flag = flag_of(option)
            if flag in changes:
                given.pop(flag, None)
            elif given.get(flag) not in (None, DEFAULT_MODEL):
                given[flag] = self.find(name := str(given[flag]), kind) or self._stand_in(flag, kind, name, found)
        for name in dict.fromkeys(found.modules):
            self._add_module(name, found)
        if "lora" in given and "lora" not in changes:
            loras = [(lora, self.find(lora.path, "LoRA")) for lora in given["lora"]]
            given["lora"] = [replace(lora, path=path) for lora, path in loras if path]
            found.unfollowed += [f"the LoRA {lora.path[:80]}" for lora, path in loras if not path]
        folders = self._models.folders("embedding") if found.embeddings else ()
        here = {path.stem.lower() for folder in folders for path in named_files(folder).values()}
        missing = [name for name in found.embeddings if name.lower() not in here]
        warn_unfollowed([*found.unfollowed, *(f"the textual inversion {name[:80]}" for name in missing)])
        return given

    def _stand_in(self, flag: str, kind: str, name: str, found: Translation) -> str | None:
        if kind == "model":
            raise PictureError(
                f"{self._picture} was drawn with the model {name[:100]}; say where it is, with -m FILE or --models-dir"
            )
        found.unfollowed.append(f"the {kind} {name[:80]}, which is not here")
        return "Lanczos" if flag == "hires-upscaler" else None

    def _add_module(self, name: str, found: Translation) -> None:
        flag = None
        if path := self.find(name, "VAE", "text encoder"):
            tensors = open_tensors(Path(path)).tensors if os.path.isfile(path) else {}
            flag = _MODULE_FLAGS.get(kind_of(tensors) or Kind.MODEL)
            is_large = any(key.endswith("token_embedding.weight") and 1280 in t.shape for key, t in tensors.items())
            flag = "clip-g" if flag == "clip-l" and is_large else flag
        if flag:
            found.given[flag] = path
        elif not any(
            PureWindowsPath(name).stem in str(value) for value in self._changes.values() if type(value) is str
        ):
            found.unfollowed.append(f"the VAE or text encoder {name[:80]}")
