"""The flags of stable-diffusion.cpp, past and present, that sdnet has no option for.

`--help` imports this module, so it must import little.
"""

from __future__ import annotations

import logging
import re
from typing import Literal, NamedTuple, TypeAlias

from sdnet.options import OptionError
from sdnet.options.values import is_number, shown
from sdnet_proto.errors import Flag

log = logging.getLogger(__name__)

Verdict: TypeAlias = Literal["refused", "warned", "automatic"]


class SdCppFlag(NamedTuple):
    takes_value: bool
    verdict: Verdict
    why: str  # the rest of the sentence that begins with the flag
    neutral: float | None = None  # the value at which it changes nothing, and is accepted in silence


def _flags(
    verdict: Verdict, why: str, names: str, switches: str = "", neutral: float | None = None
) -> dict[str, SdCppFlag]:
    """The flags in `names` take a value, and those in `switches` take none."""
    with_value = dict.fromkeys(names.split(), SdCppFlag(True, verdict, why, neutral))
    return with_value | dict.fromkeys(switches.split(), SdCppFlag(False, verdict, why, neutral))


def _lacking(feature: str, names: str, switches: str = "", neutral: float | None = None) -> dict[str, SdCppFlag]:
    return _flags("refused", f"is for {feature}, which sdnet lacks", names, switches, neutral)


def _needless(why: str, names: str, switches: str = "") -> dict[str, SdCppFlag]:
    return _flags("warned", f"has no effect: {why}", names, switches)


_HIGH_NOISE = (
    "diffusion-model steps cfg-scale img-cfg-scale guidance slg-scale skip-layer-start skip-layer-end skip-layers eta "
    "sampling-method scheduler"
)
FLAGS = {
    **_lacking("the T5 encoder of FLUX.1, SD3, Chroma, MiniT2I and video models", "t5xxl"),
    **_lacking("Wan 2.2", " ".join(f"high-noise-{name}" for name in _HIGH_NOISE.split()) + " moe-boundary"),
    **_lacking("Ideogram 4", "uncond-diffusion-model"),
    **_lacking("AnimateDiff", "motion-module"),
    **_lacking(
        "video",
        "embeddings-connectors audio-vae end-img control-video vace-strength ref-video ref-video-audio ref-audio "
        "extra-tiling-args",
        "temporal-tiling",
    ),
    **_lacking("video", "video-frames", neutral=1),
    **_lacking(
        "PhotoMaker",
        "photo-maker pm-id-images-dir pm-id-embed-path pm-style-strength stacked-id-embd-dir input-id-images-dir "
        "style-ratio",
        "normalize-input",
    ),
    **_lacking("PuLID", "pulid-weights pulid-id-embedding pulid-id-weight"),
    **_lacking("PiD's choice of latents", "vae-format"),
    **_lacking(
        "Chroma and Qwen-Image Edit",
        "model-args chroma-t5-mask-pad",
        "chroma-disable-dit-mask chroma-enable-t5-mask chroma-use-t5-mask qwen-image-zero-cond-t",
    ),
    **_lacking("Qwen-Image Layered", "qwen-image-layers"),
    **_lacking("NitroFusion", "timestep-shift", neutral=0),
    **_lacking("skip-layer guidance", "slg-scale", neutral=0),
    **_lacking("separate guidance by the input picture", "img-cfg-scale", neutral=1),
    **_lacking("guidance schedules, APG and the samplers' further settings", "extra-sample-args"),
    **_lacking("seamless tiling", "", "circular circularx circulary"),
    **_lacking("other ways to fit reference pictures", "ref-image-args", "disable-auto-resize-ref-image"),
    **_lacking("quantising by an importance matrix", "imat-in imat-out"),
    **_lacking("converting model files", "tensor-type-rules", "convert-name"),
    **_lacking("printing metadata", "image metadata-format", "metadata-raw metadata-brief metadata-all"),
    **_lacking("numbering pictures from another start", "output-begin-idx", neutral=0),
    **_flags("refused", "lists ggml's devices, which sdnet lacks; run `sdnet workers`", "", "list-devices"),
    **_needless(
        "sdnet has no step cache, and computes every step",
        "cache-mode cache-option cache-preset scm-mask scm-policy easycache",
    ),
    **_needless("sdnet lacks ggml's RPC; run `sdnet serve-worker` on those machines", "rpc-servers"),
    **_needless("sdnet takes its budget from free memory, or from --max-memory", "max-vram"),
    **_needless("sdnet sizes the VAE's tiles by itself", "vae-tile-size vae-tile-overlap vae-relative-tile-size"),
    **_needless("sdnet numbers the references as each model was trained", "", "increase-ref-index"),
    **_needless("previews show the model's guess", "", "preview-noisy"),
    **_needless("sdnet serves its own page", "serve-html-path"),
    **_needless("it adjusts something that sdnet lacks", "fps skip-layers skip-layer-start skip-layer-end"),
    **_flags(
        "automatic",
        "has no effect: sdnet decides this by itself",
        "params-backend lora-apply-mode guidance split-mode hires-upscale-tile-size",
        "offload-to-cpu mmap stream-layers eager-load auto-fit force-sdxl-vae-conv-scale color",
    ),
}
_MODES = {
    "vid_gen": "video",
    "img2vid": "video",
    "convert": "converting model files",
    "metadata": "printing metadata",
}
_LACKING_BACK_END = re.compile(r"(vulkan|metal|mtl|rpc|sycl|rocm|hip|musa|cann|blas)\d*", re.IGNORECASE)


def judge(flag: str, value: object) -> None:
    """Refuse a flag of `FLAGS`, or say that it has no effect. Only the command line has these flags."""
    row = FLAGS[flag]
    if is_number(str(value)) and float(str(value).replace(",", ".")) == row.neutral:
        return
    if row.verdict == "refused":
        raise OptionError(f"--{flag} {row.why}")
    log.log(logging.WARNING if row.verdict == "warned" else logging.DEBUG, "--%s %s", flag, row.why)


def judge_mode(mode: str) -> None:
    """Refuse a mode that sdnet lacks."""
    if mode in _MODES:
        raise OptionError(
            Flag("mode"),
            f" {mode} is for {_MODES[mode]}, which sdnet lacks",
            remedy="it only draws pictures",
            usage="it loads a file as it is, and quantises with --type" if mode == "convert" else "",
        )


def place_of(backends: str) -> str:
    """Translate `--backend` into `--place`. The planner places a module whose back end sdnet lacks."""
    places = []
    for entry in backends.split(","):
        module, equals, devices = entry.rpartition("=")
        if any(_LACKING_BACK_END.fullmatch(device.strip()) for device in devices.split("&")):
            log.warning("sdnet lacks the back end %s, so it chooses a device by itself", shown(devices))
            devices = "auto"
        prefix = "" if module.strip().lower() in ("all", "default", "*") else module + equals
        devices = re.sub(r"(cuda|opencl)(\d)", r"\1:\2", devices, flags=re.IGNORECASE)
        places.append(prefix + devices.replace("&", "+"))
    return ",".join(places)
