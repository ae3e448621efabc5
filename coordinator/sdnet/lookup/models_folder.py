"""Lists the files under `--models-dir` and SDNET_HOME/models by kind and name.

A name is only ever looked up in a listing and never used as a path, so a client cannot reach any other file.
"""

from __future__ import annotations

import os
import re
from collections.abc import Hashable, Mapping, Sequence
from functools import cache, lru_cache
from itertools import chain
from pathlib import Path, PureWindowsPath

from sdnet.context import warn
from sdnet.families import loading
from sdnet.files.containers import ONNX
from sdnet.files.onnx_files import needs_export
from sdnet.files.sources import INDEXES
from sdnet.lookup.catalogue import CatalogueEntry, entry_named, entry_of_detector, refuse_unpulled
from sdnet.lookup.fingerprints import file_version
from sdnet.lookup.pulls import home_models, pull_named, pull_of_file, pulls
from sdnet.options import FIELDS, UPSCALERS, FieldKind, Options, field_names
from sdnet.options.adetailer import is_face_model
from sdnet.options.values import shown
from sdnet.text.files import SUFFIXES, named_files, named_paths
from sdnet_proto.errors import Flag, SdnetError

DETECTOR = "detector"
# The subfolders of A1111's and ComfyUI's models folders, in lower case.
_FOLDERS = {
    "model": ("stable-diffusion", "checkpoints", "diffusers", "diffusion_models", "unet"),
    "text encoder": ("text_encoders", "text_encoder", "clip"),
    "VAE": ("vae",),
    "TAESD": ("vae-taesd", "vae_approx", "taesd"),
    "ControlNet": ("controlnet", "model_patches"),
    "LoRA": ("lora", "loras", "lycoris"),
    "embedding": ("embeddings",),
    "upscaler": ("esrgan", "realesrgan", "upscale_models"),
    "IP-Adapter": ("ipadapter", "ip-adapter", "ip_adapter"),
    "image encoder": ("clip_vision",),
    DETECTOR: (
        *("detectors", "onnx", "adetailer", "ultralytics", "insightface"),
        *("annotator", "annotators", "controlnetpreprocessor", "birefnet", "rembg"),
    ),
    "wildcards": ("wildcards",),
}
# Where the two programs and their ControlNet extensions keep files outside the models folder.
_FOLDERS_BESIDE = {
    "embedding": ("embeddings",),
    DETECTOR: ("extensions/sd-webui-controlnet/annotator/downloads", "custom_nodes/comfyui_controlnet_aux/ckpts"),
}
_KNOWN_FOLDERS = frozenset(name for names in _FOLDERS.values() for name in names)
FILE_KINDS = tuple(kind for kind in _FOLDERS if kind != "wildcards")
# The subfolder that ComfyUI gives each kind. A model's depends on whether it is a checkpoint, a denoiser or a folder.
_COMFYUI_FOLDERS = {
    "text encoder": "text_encoders",
    "VAE": "vae",
    "TAESD": "vae_approx",
    "ControlNet": "controlnet",
    "LoRA": "loras",
    "embedding": "embeddings",
    "upscaler": "upscale_models",
    "IP-Adapter": "ipadapter",
    "image encoder": "clip_vision",
}
# For each kind that has one, the option that names a folder of such files.
FOLDER_OPTIONS = {FIELDS[name].file_kind: name for name in field_names(FieldKind.FOLDER) if FIELDS[name].file_kind}
# The options of `sdnet serve` whose files join the listing of their kind. The model's own are passed separately.
_FILE_OPTIONS = [
    field
    for field in FIELDS.values()
    if field.kind is FieldKind.MODEL_FILE and not field.of_model and (field.bare_if_single or not field.repeats)
]
_NO_FLAGS = Options()
# What A1111 calls the files that Real-ESRGAN's authors published.
UPSCALER_TITLES = {
    "realesrgan": "R-ESRGAN 4x+",  # the catalogue's name for the next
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
# This leaves out diffusion_pytorch_model_promax, which is a second ControlNet in the same folder.
_DIFFUSERS_WEIGHTS = re.compile(r"diffusion_pytorch_model(?!_)")
MODULES = ("VAE", "text encoder")
_BUILT_IN = {"demo": "demo"}


class ModelsFolder:
    """A models folder as A1111 or ComfyUI lays it out, and after it SDNET_HOME/models.

    They are read at each call, so a new file can be used at once.
    """

    def __init__(
        self, root: Path | None, model: str | None = None, vae: str | None = None, flags: Options | None = None
    ) -> None:
        """`model`, `vae` and the files in `flags` come from the command line, and are listed wherever they are."""
        if root and not root.is_dir():
            raise SdnetError(Flag("models_dir"), f" {root} is not a folder")
        self._root = _models_root(root.absolute()) if root else None
        flags = flags or _NO_FLAGS
        self._given = {"model": [model], "VAE": [vae]}
        for field in _FILE_OPTIONS:
            value = getattr(flags, field.name)
            files = value if field.repeats else [value]
            self._given.setdefault(field.file_kind, []).extend(file for file in files if file not in UPSCALERS)
        self._given_folders = {kind: getattr(flags, name) for kind, name in FOLDER_OPTIONS.items()}

    @property
    def root(self) -> Path | None:
        """The folder that was given, if one was."""
        return self._root

    def _roots(self) -> list[Path]:
        return [root for root in dict.fromkeys([self._root, home_models(make=False)]) if root and root.is_dir()]

    def all_files(self) -> list[Path]:
        """Every file of weights, whatever its kind and wherever it lies."""
        return [path for root in self._roots() for path in named_files(root).values()]

    @property
    def download_root(self) -> Path:
        """A container may have the given folder mounted read-only."""
        return self._root if self._root and os.access(self._root, os.W_OK) else home_models()

    def destination(self, kind: str, model_folder: str = "checkpoints") -> Path:
        """The folder for a new file. `model_folder` is ComfyUI's for this sort of model."""
        root = self.download_root
        if kind == DETECTOR:  # the other folders are those of extensions, which would offer the file as their own
            return root / "detectors"
        wanted = _COMFYUI_FOLDERS.get(kind, model_folder)
        present = _usual(root, kind)
        if kind == "model" and not present and any("/" in name for name in _loose_models(root)):
            return root  # a first folder for checkpoints would hide the models in the other subfolders
        for name in (wanted, *(["stable-diffusion"] if kind == "model" else _FOLDERS[kind])):
            if found := next((path for path in present if path.name.lower() == name), None):
                return found
        return root / wanted

    def folder(self, kind: str) -> Path | None:
        return next(iter(self.folders(kind)), None)

    def folders(self, kind: str) -> list[Path]:
        """A folder that an option gives replaces the usual ones. For upscalers it is added to them."""
        usual = []
        for root in self._roots():
            usual += _usual(root, kind)
            if root == self._root:
                usual += filter(Path.is_dir, (root.parent / name for name in _FOLDERS_BESIDE.get(kind, ())))
        if not (given := self._given_folders.get(kind)):
            return usual
        return [Path(given).absolute(), *usual] if kind == "upscaler" else [Path(given).absolute()]

    def listing(self, kind: str) -> dict[str, str]:
        """Map each name that clients see to the value that `Options` takes."""
        found = _with_pulled_names(self._of_kind(kind), kind)
        for given in filter(None, self._given.get(kind, ())):
            # A bare name means a file in --upscalers-dir, or a detector that is listed under that name.
            is_bare_name = not os.path.exists(given) and (kind == "upscaler" or (kind == DETECTOR and "/" not in given))
            is_listed = {given, os.path.abspath(given)} & set(found.values())
            if not is_bare_name and not is_listed:
                found = {_label(given, found): given} | found
        if kind == "upscaler":  # they are in A1111's order, since its scripts choose one by number
            found = dict(sorted(found.items(), key=lambda entry: upscaler_title(entry[0]).lower()))
        return found | _BUILT_IN if kind in ("model", "ControlNet") else found

    def _of_kind(self, kind: str) -> dict[str, str]:
        """The files in the kind's folders, corrected for the kinds that people keep in each other's folders."""
        if kind == "model":
            return self._models()
        if kind == DETECTOR:
            return self.detector_files(ONNX)
        found = self._inside(kind)
        if kind == "ControlNet":
            return {name: path for name, path in found.items() if not is_adapter(name)}
        if kind == "IP-Adapter":
            found |= {name: path for name, path in self._inside("ControlNet").items() if is_adapter(name)}
            return {name: path for name, path in found.items() if not _ENCODER.search(name)}
        if kind == "image encoder":
            return found | {name: path for name, path in self._inside("IP-Adapter").items() if _ENCODER.search(name)}
        return found

    def _models(self) -> dict[str, str]:
        found: dict[str, str] = {}
        for root in self._roots():
            own: dict[str, str] = {}
            for folder in _usual(root, "model"):
                own = _entries(folder) | own
            for name, path in (*own.items(), *_loose_models(root).items()):
                found.setdefault(name, path)
        return found

    def detector_files(self, suffix: str) -> dict[str, str]:
        """The files with this suffix in the detectors' folders, by name. An ONNX file may also lie at the top."""
        found: dict[str, str] = {}
        for folder in self.folders(DETECTOR):
            found = named_paths(folder, frozenset(), (suffix,)) | found
        for root in self._roots() if suffix == ONNX else ():
            found = {path.stem: str(path) for path in root.glob(f"[!.]*{ONNX}")} | found
        return dict(sorted(found.items(), key=lambda entry: entry[0].casefold()))

    def detector_of(self, entry: CatalogueEntry) -> str | None:
        """The file that was pulled for a detector of the catalogue, or else the user's own copy of that network."""
        if pull := pull_named(entry.name, DETECTOR):
            return pull.main.path
        companions = (pull.companions[entry.option].path for pull in pulls() if entry.option in pull.companions)
        own = (path for path in self.listing(DETECTOR).values() if entry_of_detector(path) is entry)
        return next(filter(os.path.exists, chain(companions, own)), None)

    def name_of(self, kind: str, value: str) -> str:
        """The name that clients see for a value of `Options`."""
        paths = value, os.path.abspath(value)
        names = (name for name, path in self.listing(kind).items() if path in paths)
        return next(names, _label(value, {}))

    def find(self, kind: str, name: str) -> str:
        """The name may be written as A1111 titles it: with the file's suffix, a hash, or backslashes."""
        listing = self.listing(kind)
        wanted = re.sub(r" ?\[[0-9a-fA-F]{6,64}\]$", "", name.strip()).replace("\\", "/")
        for candidate in (name, wanted, _without_suffix(wanted)):
            if candidate in listing:
                return listing[candidate]
        folded = _without_suffix(wanted).casefold()
        for known, path in listing.items():
            if folded in (known.casefold(), known.rpartition("/")[2].casefold()):
                return path
        for path in listing.values():  # a pulled file is listed under the name that was pulled
            if folded == _without_suffix(os.path.basename(path)).casefold():
                return path
        if pull := pull_named(name, kind):
            return pull.main.path
        if kind == "upscaler":
            titled = {upscaler_title(known).casefold(): path for known, path in listing.items()}
            titled |= {method.casefold(): method for method in UPSCALERS}
            if found := titled.get(wanted.casefold()):
                return found
        if kind == DETECTOR and (found := self._detector_called(folded)):
            return found
        offered = ", ".join(list(listing)[:20]) or "none"
        # The name is at fault and not the folder, so the field is the first option that takes this kind of file.
        field = next((each for each in field_names(FieldKind.MODEL_FILE) if FIELDS[each].file_kind == kind), "prompt")
        refuse_unpulled(kind, name, field)
        raise SdnetError(
            f"there is no {kind} {shown(name)} in ", Flag("models_dir"), f"; it has {offered}", field=field
        )

    def _detector_called(self, name: str) -> str | None:
        """Find a detector by the catalogue's name for it, or by that of one of ADetailer's files."""
        unexported = self.detector_files(".pt").values()
        path = next((path for path in unexported if Path(path).stem.casefold() == name.rpartition("/")[2]), None)
        if is_face_model(name):  # A1111's clients and pictures name these, and few users have exported them
            yunet = self.find(DETECTOR, "yunet")
            remedy = needs_export(path).problem.remedy if path else ""
            warn(f"{name} is not here in ONNX, so YuNet finds the faces", field="ad_model", usage=remedy)
            return yunet
        if path:
            raise needs_export(path)
        entry = entry_named(name)
        return self.detector_of(entry) if entry and entry.kind == DETECTOR else None

    def companions(self, model: str, preferred: Sequence[str]) -> dict[str, str]:
        """Find the text encoder and the VAE for a lone denoiser, by field name. The `preferred` files come first."""
        # Every request comes here, and a folder, a hub id or a whole checkpoint needs no listing.
        if not os.path.isfile(model) or not _takes_companions(model, file_version(model)):
            return {}
        pull = pull_of_file(model)
        pulled = [file.path for file in pull.companions.values() if os.path.exists(file.path)] if pull else []
        # The files that were chosen for this denoiser come before the others, which may not fit the devices.
        files = [model, *preferred, *pulled, *(path for kind in MODULES for path in self.listing(kind).values())]
        return _companions(tuple(files), tuple(map(file_version, files)))

    def image_encoder_for(self, adapter: str, preferred: Sequence[str] = ()) -> str | None:
        """Find the image encoder that suits an IP-Adapter, going by their weights. The `preferred` files come first."""
        files = [adapter, *preferred, *self.listing("image encoder").values()]
        return _image_encoder(tuple(files), tuple(map(file_version, files)))

    def find_module(self, name: str) -> str:
        """Find a VAE or a text encoder, which Forge names by its whole path."""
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


def _models_root(folder: Path) -> Path:
    """The user may name the folder of A1111 or ComfyUI itself, in place of the models folder inside it."""
    inner = folder / "models"
    return inner if inner.is_dir() and not _usual(folder, "model") else folder


def _usual(root: Path, kind: str) -> list[Path]:
    children = sorted(name for name in os.listdir(root) if name.lower() in _FOLDERS[kind]) if root.is_dir() else []
    found = (root / child for name in _FOLDERS[kind] for child in children if child.lower() == name)
    return list(filter(Path.is_dir, found))


def _loose_models(root: Path) -> dict[str, str]:
    """The models outside the known subfolders. Beside a folder for checkpoints, other subfolders hold other things."""
    has_own_folder = bool(_usual(root, "model"))
    skipped = frozenset() if _is_pipeline(root) else _KNOWN_FOLDERS
    return {
        name: path
        for name, path in _entries(root, skipped).items()
        if name.partition("/")[0].lower() not in _KNOWN_FOLDERS and not (has_own_folder and "/" in name)
    }


def _with_pulled_names(files: dict[str, str], kind: str) -> dict[str, str]:
    """List what was pulled under the name that was pulled, unless one of the user's files has that name."""
    pulled: dict[str, str] = {}
    of_kind = [pull for pull in pulls() if pull.kind == kind]
    taken = {name.rpartition("/")[2].casefold() for name in files} if of_kind else set()
    for pull in of_kind:
        if pull.name.casefold() not in taken:
            pulled[pull.name] = pull.main.path
            if not pull.main.is_own:
                files = {name: path for name, path in files.items() if path != pull.main.path}
    return pulled | files


def is_adapter(name: str) -> bool:
    return bool(_ADAPTER.search(name))


def upscaler_names(library: ModelsFolder) -> list[str]:
    """The upscalers as A1111 lists them. Its scripts choose one by its position in this list."""
    return ["None", "Lanczos", "Nearest", *map(upscaler_title, library.listing("upscaler"))]


def upscaler_title(name: str) -> str:
    return UPSCALER_TITLES.get(name.rpartition("/")[2].casefold(), name)


@lru_cache(maxsize=32)
def _image_encoder(files: tuple[str, ...], versions: Hashable) -> str | None:
    return loading.image_encoder_for(files[0], files[1:])


@lru_cache(maxsize=32)
def _takes_companions(model: str, version: Hashable) -> bool:
    return loading.takes_companions(model)


@lru_cache(maxsize=32)
def _companions(files: tuple[str, ...], versions: Hashable) -> dict[str, str]:
    return loading.find_companions(files[0], files[1:])


def _entries(folder: Path, skipped: frozenset[str] = frozenset()) -> dict[str, str]:
    """The model files under a folder, by name. A diffusers folder is listed in place of the files inside it."""
    entries = {}
    is_pipeline = cache(lambda subfolder: _is_pipeline(folder / subfolder))
    for name, path in named_paths(folder, skipped).items():
        parent, _, stem = name.rpartition("/")
        if parent and is_pipeline(above := parent.rpartition("/")[0]):
            entries[above or folder.name] = str(folder / above)
        elif _DIFFUSERS_WEIGHTS.match(stem) and (folder / parent / "config.json").exists():
            entries[parent or folder.name] = str(folder / parent)
        else:
            entries[name] = path
    return dict(sorted(entries.items(), key=lambda entry: entry[0].casefold()))


def _is_pipeline(folder: Path) -> bool:
    return any((folder / index).exists() for index in INDEXES)


def _without_suffix(name: str) -> str:
    return name.rpartition(".")[0] if name.lower().endswith((*SUFFIXES, ONNX)) else name


def _label(given: str, taken: Mapping[str, str]) -> str:
    label = _without_suffix(Path(given).name)
    is_taken = label in taken or (label in _BUILT_IN and given != label)
    return f"{label} (default)" if is_taken else label
