"""The files under --models-dir, by kind and name. A name is only looked up in a listing, and never used as a path."""

from __future__ import annotations

import os
import re
from collections.abc import Hashable, Mapping, Sequence
from functools import lru_cache
from pathlib import Path, PureWindowsPath

from sdnet.families import loading
from sdnet.lookup.fingerprints import file_version
from sdnet.options import UPSCALERS, Options
from sdnet.text.files import SUFFIXES, named_files
from sdnet.values import shown
from sdnet_proto.errors import SdnetError

# The subfolders of A1111's and ComfyUI's models folders, in lower case.
_FOLDERS = {
    "model": ("stable-diffusion", "checkpoints", "diffusers", "diffusion_models", "unet"),
    "text encoder": ("text_encoders", "text_encoder", "clip"),
    "VAE": ("vae",),
    "TAESD": ("vae-taesd", "vae_approx", "taesd"),
    "ControlNet": ("controlnet",),
    "LoRA": ("lora", "loras", "lycoris"),
    "embedding": ("embeddings",),
    "upscaler": ("esrgan", "realesrgan", "upscale_models"),
    "IP-Adapter": ("ipadapter", "ip-adapter", "ip_adapter"),
    "image encoder": ("clip_vision",),
    "wildcards": ("wildcards",),
}
FILE_KINDS = tuple(kind for kind in _FOLDERS if kind != "wildcards")
# The options of `sdnet serve` that add a file to a kind, and those that add a folder.
_GIVEN_FILES = {
    "upscaler": ("upscale_model", "hires_upscaler"),
    "IP-Adapter": ("ip_adapter",),
    "image encoder": ("clip_vision",),
}
_GIVEN_FOLDERS = {
    "LoRA": "lora_model_dir",
    "embedding": "embd_dir",
    "upscaler": "upscalers_dir",
    "wildcards": "wildcards_dir",
}
# What A1111 calls the files that Real-ESRGAN's authors published.
UPSCALER_TITLES = {
    "realesrgan_x4plus": "R-ESRGAN 4x+",
    "realesrgan_x4plus_anime_6b": "R-ESRGAN 4x+ Anime6B",
    "realesrgan_x2plus": "R-ESRGAN 2x+",
    "realesr-general-x4v3": "R-ESRGAN General 4xV3",
    "realesr-general-wdn-x4v3": "R-ESRGAN General WDN 4xV3",
    "realesr-animevideov3": "R-ESRGAN AnimeVideo",
}
HIRES_ALIASES = {"none": "Lanczos", "latent (antialiased)": "Latent", "latent (bicubic antialiased)": UPSCALERS[3]}
# A1111 keeps adapters among the ControlNets, and they are published with their encoders in a subfolder.
_ADAPTER = re.compile(r"ip[-_ ]?adapter", re.IGNORECASE)
_ENCODER = re.compile(r"image_encoder|clip[-_]vi", re.IGNORECASE)
MODULES = ("VAE", "text encoder")
_BUILT_IN = {"demo": "demo"}


class ModelsFolder:
    """Folders are read at each call, so a file that is copied in can be used at once."""

    def __init__(
        self, root: Path | None, model: str | None = None, vae: str | None = None, flags: Options | None = None
    ) -> None:
        """`model`, `vae` and the files in `flags` were named on the command line, and are offered wherever they lie."""
        if root and not root.is_dir():
            raise SdnetError(f"--models-dir {root} is not a folder")
        root = root and root.absolute()
        self._root = root / "models" if root and (root / "models").is_dir() and not _usual(root, "model") else root
        flags = flags or Options()
        self._given = {"model": [model], "VAE": [vae]} | {
            kind: [file for name in names if (file := getattr(flags, name)) not in UPSCALERS]
            for kind, names in _GIVEN_FILES.items()
        }
        self._given_folders = {kind: getattr(flags, name) for kind, name in _GIVEN_FOLDERS.items()}

    @property
    def root(self) -> Path | None:
        return self._root

    def folder(self, kind: str) -> Path | None:
        return next(iter(self.folders(kind)), None)

    def listing(self, kind: str) -> dict[str, str]:
        """From the name that clients see to what `Options` takes."""
        found = self._inside(kind)
        if kind == "ControlNet":
            found = {name: path for name, path in found.items() if not is_adapter(name)}
        elif kind == "IP-Adapter":
            found |= {name: path for name, path in self._inside("ControlNet").items() if is_adapter(name)}
            found = {name: path for name, path in found.items() if not _ENCODER.search(name)}
        elif kind == "image encoder":
            found |= {name: path for name, path in self._inside("IP-Adapter").items() if _ENCODER.search(name)}
        if kind == "model" and self._root:
            # With a folder for checkpoints, the other subfolders hold upscalers and the like.
            others, organised = {name for names in _FOLDERS.values() for name in names}, bool(self.folders(kind))
            for name, path in _entries(self._root).items():
                if name.partition("/")[0].lower() not in others and not (organised and "/" in name):
                    found.setdefault(name, path)
        for given in self._given.get(kind, ()):
            is_bare_name = kind == "upscaler" and given and not os.path.exists(given)  # of a file in --upscalers-dir
            if given and not is_bare_name and not {given, os.path.abspath(given)} & set(found.values()):
                found = {_label(given, found): given} | found
        if kind == "upscaler":  # in A1111's order, since its scripts choose one by number
            found = dict(sorted(found.items(), key=lambda entry: upscaler_title(entry[0]).lower()))
        return found | _BUILT_IN if kind in ("model", "ControlNet") else found

    def name_of(self, kind: str, value: str) -> str:
        names = (name for name, path in self.listing(kind).items() if path in (value, os.path.abspath(value)))
        return next(names, _label(value, {}))

    def find(self, kind: str, name: str) -> str:
        """A name may be written as A1111 titles it: with the file's suffix, a hash, or backslashes."""
        listing = self.listing(kind)
        wanted = re.sub(r" ?\[[0-9a-fA-F]{6,64}\]$", "", name.strip()).replace("\\", "/")
        for candidate in (name, wanted, _without_suffix(wanted)):
            if candidate in listing:
                return listing[candidate]
        for known, path in listing.items():
            if _without_suffix(wanted).casefold() in (known.casefold(), known.rpartition("/")[2].casefold()):
                return path
        if kind == "upscaler":
            titled = {upscaler_title(known).casefold(): path for known, path in listing.items()}
            if found := (titled | {each.casefold(): each for each in UPSCALERS}).get(wanted.casefold()):
                return found
        offered = ", ".join(list(listing)[:20]) or "none"
        raise SdnetError(f"there is no {kind} {shown(name)} in --models-dir; it has {offered}")

    def companions(self, model: str, preferred: Sequence[str]) -> dict[str, str]:
        """The encoder and the VAE for a denoiser that comes alone, as options."""
        files = [model, *preferred, *(path for kind in MODULES for path in self.listing(kind).values())]
        return _companions(tuple(files), tuple(map(file_version, files)))

    def image_encoder_for(self, adapter: str) -> str | None:
        """The one that suits an IP-Adapter, going by their weights."""
        files = [adapter, *self.listing("image encoder").values()]
        return _image_encoder(tuple(files), tuple(map(file_version, files)))

    def find_module(self, name: str) -> str:
        """Forge names a VAE or a text encoder by its whole path."""
        name = PureWindowsPath(name).name
        try:
            return self.find("VAE", name)
        except SdnetError:
            return self.find("text encoder", name)

    def _inside(self, kind: str) -> dict[str, str]:
        found: dict[str, str] = {}
        for folder in self.folders(kind):
            found = _entries(folder) | found
        return found

    def folders(self, kind: str) -> list[Path]:
        """A folder that was given stands in for the usual one, but upscalers have several anyway."""
        usual = _usual(self._root, kind) if self._root else []
        if self._root and kind == "embedding":  # A1111 keeps them beside its models folder
            usual += filter(Path.is_dir, [self._root.parent / "embeddings"])
        if given := self._given_folders.get(kind):
            return [Path(given).absolute(), *(usual if kind == "upscaler" else ())]
        return usual


def _usual(root: Path, kind: str) -> list[Path]:
    children = sorted(root.iterdir()) if root.is_dir() else []
    return [path for name in _FOLDERS[kind] for path in children if path.name.lower() == name and path.is_dir()]


def is_adapter(name: str) -> bool:
    return bool(_ADAPTER.search(name))


def upscaler_names(library: ModelsFolder) -> list[str]:
    """As A1111 lists them. Its scripts choose one by its place here."""
    return ["None", "Lanczos", "Nearest", *map(upscaler_title, library.listing("upscaler"))]


def upscaler_title(name: str) -> str:
    return UPSCALER_TITLES.get(name.rpartition("/")[2].casefold(), name)


@lru_cache(maxsize=32)
def _image_encoder(files: tuple[str, ...], versions: Hashable) -> str | None:
    return loading.image_encoder_for(files[0], files[1:])


@lru_cache(maxsize=32)
def _companions(files: tuple[str, ...], versions: Hashable) -> dict[str, str]:
    return loading.find_companions(files[0], files[1:])


def _entries(folder: Path) -> dict[str, str]:
    """Single files, and diffusers folders in place of the files inside them."""
    entries = {}
    for name, path in named_files(folder).items():
        if (path.parent.parent / "model_index.json").exists() and path.parent != folder:
            path = path.parent.parent
        elif path.name.startswith("diffusion_pytorch_model") and (path.parent / "config.json").exists():
            path = path.parent
        if path.is_dir():
            name = path.relative_to(folder).as_posix() if path != folder else folder.name
        entries[name] = str(path)
    return dict(sorted(entries.items(), key=lambda entry: entry[0].casefold()))


def _without_suffix(name: str) -> str:
    return name.rpartition(".")[0] if name.lower().endswith(SUFFIXES) else name


def _label(given: str, taken: Mapping[str, str]) -> str:
    label = _without_suffix(Path(given).name)
    return f"{label} (default)" if label in taken or (label in _BUILT_IN and given != label) else label
