"""The A1111 routes that say what this server has. What sdnet lacks is listed as empty."""

from __future__ import annotations

import re
from pathlib import Path
from typing import Any

import psutil
from fastapi import APIRouter

from sdnet.lookup.detectors import repair_detectors
from sdnet.lookup.models_folder import MODULES, upscaler_names
from sdnet.options import MAX_CONTROLS, UPSCALERS
from sdnet.sampling import SAMPLERS, SCHEDULES
from sdnet.server import adetailer
from sdnet.server.control_units import ADAPTER_MODULES, PREPROCESSORS, preprocessor
from sdnet.server.routing import TheService
from sdnet.server.scripts import IMG2IMG_SCRIPTS, PLOT
from sdnet.server.service import JobService
from sdnet.text.files import named_files, trained_name

router = APIRouter(tags=["A1111: options and listings"])

Listing = list[dict[str, Any]]
# The extension's groups of ControlNets, each with its preprocessor and what the names of its models hold.
_CONTROL_TYPES = {
    "Canny": ("canny", "canny|union"),
    "Depth": ("depth", "depth|union"),
    "Lineart": ("lineart", "lineart|union"),
    "OpenPose": ("pose", "pose|union"),
    "Scribble": ("invert", "scribble|sketch|union"),
    "Tile": ("tile_resample", "tile|union"),
}


@router.get("/sdapi/v1/options")
def get_options(service: TheService) -> dict[str, Any]:
    return service.settings.describe()


@router.post("/sdapi/v1/options")
def set_options(options: dict[str, Any], service: TheService) -> None:
    """Change the defaults for all clients. An option that sdnet cannot follow is reported in the log."""
    service.settings.update(options)


@router.get("/sdapi/v1/sd-models")
def models(service: TheService) -> Listing:
    return [
        {"title": name, "model_name": name, "hash": None, "sha256": None, "filename": Path(path).name, "config": None}
        for name, path in service.library.listing("model").items()
    ]


@router.get("/sdapi/v1/sd-vae")
def vaes(service: TheService) -> Listing:
    return [{"model_name": name, "filename": Path(path).name} for name, path in service.library.listing("VAE").items()]


@router.get("/sdapi/v1/sd-modules")
def modules(service: TheService) -> Listing:
    """The VAEs and text encoders that the option forge_additional_modules may name."""
    listed = (entry for kind in MODULES for entry in service.library.listing(kind).items())
    return [{"model_name": name, "filename": Path(path).name} for name, path in listed]


@router.get("/sdapi/v1/loras")
def loras(service: TheService) -> Listing:
    return [
        {"name": path.stem, "alias": trained_name(path) or path.stem, "path": name + path.suffix, "metadata": {}}
        for name, path in _files(service, "LoRA")
    ]


def _files(service: JobService, kind: str) -> list[tuple[str, Path]]:
    return [entry for folder in service.library.folders(kind) for entry in named_files(folder).items()]


@router.get("/sdapi/v1/embeddings")
def embeddings(service: TheService) -> dict[str, Any]:
    return {"loaded": {path.stem: {} for _, path in _files(service, "embedding")}, "skipped": {}}


@router.get("/sdapi/v1/samplers")
def samplers() -> Listing:
    return [{"name": each.label, "aliases": [each.name, *each.aliases], "options": {}} for each in SAMPLERS.values()]


@router.get("/sdapi/v1/schedulers")
def schedulers() -> Listing:
    listed = [{"name": each.name, "label": each.label, "aliases": list(each.aliases)} for each in SCHEDULES.values()]
    return [{"name": "automatic", "label": "Automatic", "aliases": []}, *listed]


@router.get("/sdapi/v1/upscalers")
def upscalers(service: TheService) -> Listing:
    files = [Path(path).name for path in service.library.listing("upscaler").values()]
    names = upscaler_names(service.library)
    return [
        {
            "name": name,
            "model_name": file and Path(file).stem,
            "model_path": file,
            "model_url": None,
            "scale": _scale(file),
        }
        for name, file in zip(names, [None] * (len(names) - len(files)) + files, strict=True)
    ]


@router.get("/sdapi/v1/realesrgan-models")
def realesrgan_models(service: TheService) -> Listing:
    """All the networks, whichever their architecture."""
    networks = (row for row in upscalers(service) if row["model_path"])
    return [{"name": row["name"], "path": row["model_path"], "scale": row["scale"]} for row in networks]


def _scale(file: str | None) -> int:
    """Return the scale in the file's name, or else A1111's default. Reading every network would make a listing slow."""
    found = re.search(r"(?<!\d)([1-8])x|x([1-8])(?!\d)", (file or "").lower())
    return int(found[1] or found[2]) if found else 4


@router.get("/sdapi/v1/latent-upscale-modes")
def latent_upscale_modes() -> Listing:
    return [{"name": name} for name in UPSCALERS if name.startswith("Latent")]


@router.get("/sdapi/v1/scripts")
def scripts() -> dict[str, list[str]]:
    # webuiapi knows ControlNet by the second name. Without it, it sends a call's units again with every later call.
    extensions = ["controlnet", "controlnet m2m", adetailer.SCRIPT]
    return {"txt2img": [*extensions, PLOT], "img2img": [*extensions, *IMG2IMG_SCRIPTS]}


@router.get("/sdapi/v1/memory")
def memory(service: TheService) -> dict[str, Any]:
    """`cuda` sums the budgets of all workers, whatever their kind."""
    host, workers = psutil.virtual_memory(), [each for each in service.job_queue.snapshot().workers if each.online]
    used, total = sum(each.memory_bytes for each in workers), sum(each.budget_bytes for each in workers)
    return {
        "ram": {"free": host.available, "used": host.total - host.available, "total": host.total},
        "cuda": {"system": {"free": total - used, "used": used, "total": total}},
    }


@router.get("/controlnet/model_list")
def controlnet_models(service: TheService) -> dict[str, list[str]]:
    return {"model_list": [*service.library.listing("ControlNet"), *service.library.listing("IP-Adapter")]}


@router.get("/controlnet/module_list")
def controlnet_modules() -> dict[str, Any]:
    details = {name: {"model_free": False, "sliders": []} for name in (*PREPROCESSORS, *ADAPTER_MODULES)}
    return {"module_list": list(details), "module_detail": details}


@router.get("/controlnet/control_types")
def control_types(service: TheService) -> dict[str, Any]:
    """The modules and the models by the kind of map, for a client's menus."""
    nets, adapters = (list(service.library.listing(kind)) for kind in ("ControlNet", "IP-Adapter"))
    everything = _control_type([*PREPROCESSORS[1:], *ADAPTER_MODULES], [*nets, *adapters])
    types = {"All": everything | {"default_option": "none", "default_model": "None"}}
    for title, (kind, pattern) in _CONTROL_TYPES.items():
        modules = [name for name in PREPROCESSORS if preprocessor(name) == kind]
        types[title] = _control_type(modules, [name for name in nets if re.search(pattern, name, re.IGNORECASE)])
    return {"control_types": types | {"IP-Adapter": _control_type(list(ADAPTER_MODULES), adapters)}}


def _control_type(modules: list[str], models: list[str]) -> dict[str, Any]:
    return {
        "module_list": ["none", *modules],
        "model_list": ["None", *models],
        "default_option": modules[0],
        "default_model": next(iter(models), "None"),
    }


@router.get("/controlnet/version")
def controlnet_version() -> dict[str, int]:
    return {"version": 2}


@router.get("/controlnet/settings")
def controlnet_settings() -> dict[str, int]:
    return {"control_net_unit_count": MAX_CONTROLS, "control_net_max_models_num": MAX_CONTROLS}


@router.get("/adetailer/v1/ad_model")
def adetailer_models(service: TheService) -> dict[str, list[str]]:
    return {"ad_model": list(repair_detectors(service.library))}


@router.get("/adetailer/v1/version")
def adetailer_version() -> dict[str, str]:
    return {"version": adetailer.VERSION}


def absent() -> Listing:
    """sdnet has none of these."""
    return []


def nothing_to_do() -> dict[str, Any]:
    """Some clients expect this route. Folders are read at every request, so nothing needs refreshing."""
    return {}


for _name in ("hypernetworks", "face-restorers", "prompt-styles", "extensions", "script-info"):
    router.add_api_route(f"/sdapi/v1/{_name}", absent)
for _name in ("checkpoints", "vae", "loras", "embeddings"):
    router.add_api_route(f"/sdapi/v1/refresh-{_name}", nothing_to_do, methods=["POST"])
for _path in ("/sdapi/v1/cmd-flags", "/internal/ping"):
    router.add_api_route(_path, nothing_to_do)
