"""The flags of `generate`, which `plan`, `farm` and `serve` share. Their names follow stable-diffusion.cpp."""

from __future__ import annotations

import argparse
import logging
import os
import re
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

from sdnet import values
from sdnet.cli import saved
from sdnet.context import Context
from sdnet.foreign import flags as foreign_flags
from sdnet.options import DEFAULT_MODEL, QUANTISED_TYPES, UPSCALE, UPSCALERS, OptionError, Options
from sdnet.text_files import as_text
from sdnet_proto.sizes import parse_size

log = logging.getLogger(__name__)

MODELS_DIR_HELP = "A1111's or ComfyUI's models folder, where bare names are looked up"
_CONTROL_SETTINGS = ("control-strength", "control-start", "control-end", "canny")
_QUANTISED = re.compile(r"q[2-8]_[01k]", re.IGNORECASE)
_REPEATED = (
    *("lora", "place", "conv-direct", "flash-attn", "control-net", "control-image"),
    *("ref-image", "ip-adapter-image", "vary"),
)
# stable-diffusion.cpp's switches, as the options that they stand for here.
_SHORTHANDS = {
    "--fa": ("flash-attn", "on"),
    "--diffusion-fa": ("flash-attn", "unet=on"),
    "--diffusion-conv-direct": ("conv-direct", "unet=on"),
    "--vae-conv-direct": ("conv-direct", "vae=on"),
    "--clip-on-cpu": ("place", "clip=cpu"),
    "--vae-on-cpu": ("place", "vae=cpu"),
    "--control-net-cpu": ("place", "controlnet=cpu"),
}


class _Record(argparse.Action):
    """Keeps the flags in the order typed, since the order ties a setting to its ControlNet."""

    def __init__(self, option_strings: list[str], dest: str, key: str, **settings: Any) -> None:
        super().__init__(option_strings, "given", **{**settings, "default": ()})
        self.key = key

    def __call__(self, parser: Any, namespace: argparse.Namespace, value: Any, flag: str | None = None) -> None:
        namespace.given = (*namespace.given, (self.key, self.const if self.nargs == 0 else value))


def _adder(parser: argparse.ArgumentParser, title: str) -> Callable[..., None]:
    group = parser.add_argument_group(title)

    def add(flags: str, metavar: str | None, help: str = argparse.SUPPRESS, **settings: Any) -> None:
        names = flags.split()
        settings.setdefault("key", next(name for name in names if name.startswith("--"))[2:])
        if metavar is None:
            settings = {"nargs": 0, "const": True, **settings}
        group.add_argument(*names, action=_Record, metavar=metavar, help=help, **settings)

    return add


def add_picture_flags(parser: argparse.ArgumentParser, *, prompt_argument: bool = True) -> None:
    """Every flag that ends up in `Options`, except -o. Read them with `read_options`."""
    if prompt_argument:
        parser.add_argument("bare_prompt", nargs="?", metavar="PROMPT", help="what to draw")
    add = _adder(parser, "prompt")
    add("-p --prompt", "TEXT", "what to draw; takes (word:1.2), [a:b:0.5], AND, <lora:name:0.8>, {a|b}, __file__")
    add("-n --negative-prompt --negative", "TEXT", "what to avoid")
    add("--prompt-file", "FILE", "read the prompt from a file")
    add("--negative-prompt-file", "FILE", "read the negative prompt from a file")
    add("--prompt-syntax", "TOOL", "sdnet (default for SD), a1111, a1111-1.5, sd.cpp, comfyui or plain (for the rest)")
    add("--emphasis", "MODE", "how weights act: original (default), no-norm, ignore or none")
    add("--no-pad-prompts", None, "leave the shorter prompt short, as other tools do", key="pad-prompts", const=False)
    add("--pad-prompts", None)
    add("--wildcards-dir", "FOLDER", "the lists that __name__ draws from (default: ~/.sdnet/wildcards)")
    add("--vary", "OPTION=A,B,C", "draw a labelled grid, as in cfg-scale=3,5,7 or seed=1-4; may be repeated")
    add("--clip-skip", "N", "1 uses the text encoder's last layer, 2 the one before (default: the model's own)")
    add("--from", "FILE", "draw again from a picture, its parameters or a workflow; other flags change them")
    _add_metadata_flags(add)

    add = _adder(parser, "model")
    add("-m --model", "MODEL", f"a file, a diffusers folder, a hub id or 'demo' (default: {DEFAULT_MODEL})")
    add("--models-dir", "FOLDER", MODELS_DIR_HELP)
    add("--diffusion-model", "FILE", "a denoiser alone: FLUX.2 klein, Z-Image, FLUX 3 klein, Qwen-Image 2.1 or a UNet")
    add("--llm --qwen2vl", "FILE", "its Qwen3 text encoder")
    add(
        "--llm-vision --llm_vision --qwen2vl_vision",
        "FILE",
        "a GGUF encoder's vision tower, for Qwen-Image's references",
    )
    add("--clip-l --clip_l", "FILE", "a UNet's text encoder")
    add("--clip-g --clip_g", "FILE", "SDXL's second text encoder")
    add("--vae", "FILE", "its VAE, or one in place of the model's")
    add("--taesd --tae", "FILE", "a tiny autoencoder in place of the VAE: quicker and rougher")
    add("--taesd-preview-only", None)
    add("--prediction", "eps|v", "what the UNet predicts (default: detected)")
    add("--lora", "FILE[:WEIGHT]", "apply a LoRA; a further :te=X is the text encoder's weight; may be repeated")
    add("--lora-model-dir", "FOLDER", "where <lora:name:weight> tags are looked up")
    add("--embd-dir", "FOLDER", "textual inversions, each used by its file's name in a prompt")

    add = _adder(parser, "sampling")
    add("-W --width", "N", "a multiple of 8 (default: the input picture's, or the model's own)")
    add("-H --height", "N", "as --width")
    add("--steps", "N", "default: the model's own, 20 for Stable Diffusion")
    add(
        "--cfg-scale --cfg",
        "X",
        "guidance; 1 skips the negative prompt and halves the work (default: the model's own, 7 for SD)",
    )
    add("-s --seed", "N", "a negative seed is drawn at random (default: 42)")
    add("--subseed --variation-seed", "N", "a second seed, whose noise is mixed in; a batch counts it up (default: 0)")
    add("--subseed-strength --variation-strength", "X", "0 is the seed's picture, 1 the subseed's (default: 0)")
    add("-b --batch-count", "N", "pictures to draw, with seeds counting up (default: 1)")
    add("--sampling-method --sampler", "NAME", "euler (default), euler_a, dpm++2m and more, by any tool's name")
    add("--scheduler --schedule", "NAME", "karras, discrete, exponential and others (default: to suit the sampler)")
    add("--eta", "X", "how much fresh noise a sampler adds (default: the sampler's own)")
    add("--preset", "NAME", "sampler, schedule, steps and guidance for LCM, Hyper-SD, Turbo and base models")
    add("--flow-shift", "X", "more of a flow model's steps at high noise (default: the model's own)")
    add("--rng", "cpu|cuda", "torch's CPU noise (default), or A1111's")
    add("--sampler-rng", "cpu|cuda", "for the noise that a sampler adds (default: as --rng)")
    add("--eta-noise-seed-delta --ensd", "N", "added to the seed for that noise (default: 0)")
    add("--sigmas", "A,B,C", "the noise levels themselves, in place of --scheduler and --steps")
    add("--discard-penultimate-sigma", None, "skip the last level before zero (default: for some samplers)")
    add("--no-discard-penultimate-sigma", None, key="discard-penultimate-sigma", const=False)
    add("--sgm-noise-multiplier", None, "start from slightly more noise, as ComfyUI does")

    add = _adder(parser, "starting from a picture")
    add("-r --ref-image", "FILE", "a picture to edit or draw from, for FLUX and Qwen-Image; may be repeated")
    add("-i --init-img", "FILE", "the picture to start from, or a folder of them")
    add("--strength", "X", "0 keeps it, 1 replaces it (default: 0.75, or 1 with a mask on an inpainting model)")
    add("--mask", "FILE", "white is repainted, black is kept")
    add("--mask-blur", "PIXELS", "soften the mask's edge (default: 0)")
    add("--mask-fill", "FILL", "what the masked part starts as: original (default), colours, grey or noise")
    add("--only-masked", None, "draw the masked region alone, at the model's size (default: for large pictures)")
    add("--no-only-masked", None, "draw the whole picture", key="only-masked", const=False)
    add("--only-masked-padding", "PIXELS", "of surroundings that are drawn with it (default: 32)")

    add = _adder(parser, "IP-Adapter")
    add("--ip-adapter", "FILE", "base or plus, for SD 1.5 or SDXL")
    add("--clip-vision --clip_vision", "FILE", "its image encoder")
    add("--ip-adapter-image", "FILE", "a picture whose subject and style to follow; may be repeated")
    add("--ip-adapter-strength", "X", "default: 1")

    add = _adder(parser, "ControlNets (repeat the group for each)")
    add("--control-net", "FILE", "a ControlNet, or 'demo'")
    add("--control-image", "FILE", "its edge, pose or depth map, or a folder of them (default: what is redrawn)")
    add("--control-strength", "X", "default: 1")
    add("--control-start", "X", "the share of the steps after which it acts (default: 0)")
    add("--control-end", "X", "the share of the steps after which it stops (default: 1)")
    add("--canny", None, "find the control image's edges first")

    add = _adder(parser, "hires fix (any of these switches it on)")
    add("--hires", None, "enlarge the picture and sample it again")
    add("--no-hires", None, key="hires", const=False)
    add("--hires-scale", "X", "default: 2")
    add("--hires-width", "N", "in place of --hires-scale")
    add("--hires-height", "N", "in place of --hires-scale")
    add("--hires-steps", "N", "default: as --steps")
    add("--hires-denoising-strength", "X", "default: 0.7")
    add("--hires-upscaler", "NAME", f"{', '.join(UPSCALERS)}, or an upscaler's file")
    add("--hires-cfg-scale", "X", "default: as --cfg-scale, and so for the rest")
    add("--hires-sampling-method --hires-sampler", "NAME", "the second pass's sampler")
    add("--hires-scheduler", "NAME", "its schedule")
    add("--hires-sigmas", "A,B,C", "or its noise levels")
    add("--hires-prompt", "TEXT", "its prompt")
    add("--hires-negative-prompt", "TEXT", "its negative prompt")

    add = _adder(parser, "redrawing in tiles")
    add("--tiled", None, "redraw --init-img, or the hires pass, tile by tile (default: above 4096x4096)")
    add("--no-tiled", None, key="tiled", const=False)
    add("--tile-size", "PIXELS", "default: the model's size")
    add("--tile-overlap", "PIXELS", "the least that neighbours share (default: an eighth of a tile)")
    add_upscale_flags(parser)

    add = _adder(parser, "placement and kernels")
    add("--place", "PLACES", "such as unet=phone,vae=cpu; a+b+c share a module (default: the planner's choice)")
    add("--split", "METHOD", "how workers share the denoiser: guidance, layers or tokens (default: auto)")
    add("--no-failover", None, "fail, rather than move a placed module, when its worker is lost")
    add(
        "--type", "TYPE", "f32, f16 or bf16 to compute in it, or q8_0 or q4_0 to quantise plain weights (default: auto)"
    )
    add("--vae-tiling", None, "run the VAE in tiles (default: only when it does not fit)")
    add("--conv-direct", "MODES", "on, off or auto, with overrides such as auto,vae=off", nargs="?", const="on")
    add("--flash-attn", "MODES", "as --conv-direct", nargs="?", const="on")
    add("--backend", "PLACES")
    add("-M --mode", "MODE")
    for flag, (key, value) in _SHORTHANDS.items():
        add(flag, None, key=key, const=value)
    for flag, theirs in foreign_flags.FLAGS.items():
        add(f"--{flag}", "X" if theirs.takes_value else None)


def add_upscale_flags(parser: argparse.ArgumentParser) -> None:
    add = _adder(parser, "upscaling")
    add("--upscale-model", "FILE", "an ESRGAN or Real-ESRGAN network that enlarges the finished picture")
    add("--upscale-repeats", "N", "run it so many times (default: 1)")
    add("--upscale-scale", "X", "resize its result to so many times the picture (default: the network's own)")
    add("--upscale-tile-size", "PIXELS", "default: 256")
    add("--upscalers-dir --hires-upscalers-dir", "FOLDER", "where an upscaler's bare name is looked up")


def add_tile_placement_flags(parser: argparse.ArgumentParser) -> None:
    """Those of the rest that `sdnet upscale` has a use for."""
    add = _adder(parser, "placement and kernels")
    add("--place", "PLACES", "such as phone+laptop (default: every worker)")
    add("--no-failover", None, "fail, rather than move its tiles, when a placed worker is lost")
    add("--type", "TYPE", "f32, f16 or bf16 to compute in it (default: auto)")
    add("--models-dir", "FOLDER", MODELS_DIR_HELP)
    add("--conv-direct", "MODE", "on, off or auto", nargs="?", const="on")
    _add_metadata_flags(add)


def _add_metadata_flags(add: Callable[..., None]) -> None:
    add("--embed-inputs", None, "put the input pictures in the result, so that --from needs none on another machine")
    add("--disable-image-metadata", None, "save the pixels alone, without the settings")


def add_cluster_flags(parser: argparse.ArgumentParser) -> None:
    """The flags that choose workers. Read them with `cluster_settings`."""
    add = parser.add_argument_group("workers").add_argument
    add("--worker", action="append", default=[], metavar="HOST:PORT", help="a worker that discovery cannot find")
    add("-t", "--threads", type=_threads, metavar="N", help="for a CPU worker started here (default: one a core)")
    add("--max-memory", type=_size, metavar="SIZE", help="the budget of each worker started here, such as 5G")
    add("--max-alloc", type=_size, metavar="SIZE", help="their largest buffer, such as 1024M")


def _size(text: str) -> int:
    try:
        return parse_size(text)
    except ValueError as problem:
        raise argparse.ArgumentTypeError(str(problem)) from None


def _threads(text: str) -> int | None:
    try:
        return max(values.whole(-1, 4096)(text), 0) or None
    except ValueError as problem:
        raise argparse.ArgumentTypeError(str(problem)) from None


def cluster_settings(args: argparse.Namespace) -> dict[str, Any]:
    """Keyword arguments for `Roster` and `Cluster`."""
    return {"addresses": addresses(args)} | {
        name: getattr(args, name) for name in ("threads", "max_memory", "max_alloc")
    }


def addresses(args: argparse.Namespace) -> tuple[str, ...]:
    return tuple(address.strip() for given in args.worker for address in given.split(",") if address.strip())


def given_options(args: argparse.Namespace) -> dict[str, Any]:
    """What was typed over the saved defaults, keyed by flag, for `Options.updated`."""
    given = _by_flag(args.given)
    if getattr(args, "bare_prompt", None) is not None:
        if "prompt" in given:
            raise OptionError(
                f"there are two prompts, {values.shown(given['prompt'])} and {values.shown(args.bare_prompt)}; "
                "put quotes around text that has spaces"
            )
        given["prompt"] = args.bare_prompt
    given = saved.beneath(given, _by_flag(getattr(args, "saved", ()))) | given
    if given.pop("taesd-preview-only", False):
        given.pop("taesd", None)
    return given


def _by_flag(typed: Sequence[tuple[str, Any]]) -> dict[str, Any]:
    given: dict[str, Any] = {}
    settings: dict[str, list[tuple[int, Any]]] = {}
    # A ControlNet may then go without an image, so the images no longer pair up with the nets by their number.
    counts = Counter(key for key, _ in typed)
    redraws = (counts["tiled"] or counts["init-img"]) and counts["control-image"] < counts["control-net"]
    foreign_flags.judge_mode(dict(typed).get("mode", ""))
    for key, value in typed:
        if key == "backend":
            key, value = "place", foreign_flags.place_of(value)
        if key in foreign_flags.FLAGS:
            foreign_flags.judge(key, value)
        elif key == "type" and _QUANTISED.fullmatch(value) and value.lower() not in QUANTISED_TYPES:
            log.warning("sdnet does not quantise to %s, so the weights stay as they are; it has q8_0 and q4_0", value)
        elif key in _CONTROL_SETTINGS or (key == "control-image" and redraws):
            settings.setdefault(key, []).append((max(len(given.get("control-net", ())) - 1, 0), value))
        elif key in _REPEATED:
            given.setdefault(key, []).append(value)
        elif key.endswith("prompt-file"):
            given[key.removesuffix("-file")] = _read_prompt(key, value)
        else:
            given[key] = value
    for key, column in settings.items():
        given[key] = _control_column(key, column, len(given.get("control-net", ())))
    if given.get("mode", "img_gen") not in ("img_gen", "txt2img", "img2img", UPSCALE):
        raise OptionError("sdnet only draws pictures: --mode must be img_gen, txt2img, img2img or upscale")
    return given


def _control_column(key: str, typed: list[tuple[int, Any]], nets: int) -> list[Any]:
    """A setting belongs to the --control-net before it, unless there is exactly one for each."""
    if not nets or len(typed) == nets:
        return [value for _, value in typed]
    return [dict(typed).get(net) for net in range(nets)]


def _read_prompt(flag: str, name: str) -> str:
    try:
        with open(values.path(name), "rb") as file, as_text(file) as text:
            return text.read(1 << 20).strip()
    except (OSError, ValueError) as problem:
        raise OptionError(f"--{flag} {name}: {getattr(problem, 'strerror', problem)}") from None


def read_options(args: argparse.Namespace) -> Options:
    given = given_options(args)
    if "from" not in given:
        return Options.from_dict(given)
    from sdnet.cli.progress import shown_progress  # imported late, since these bring in numpy and gRPC
    from sdnet.pipeline import options_from_picture

    defaults = {flag: given.pop(flag) for flag in given.keys() - dict(args.given).keys() if flag.endswith("-dir")}
    with shown_progress() as progress, Context(progress).active():
        return options_from_picture(os.path.expanduser(given.pop("from")), given, defaults)


def files_read(args: argparse.Namespace) -> list[str]:
    """Those that `read_options` takes settings from."""
    given = (*getattr(args, "saved", ()), *args.given)
    return [os.path.expanduser(value) for key, value in given if key == "from" or key.endswith("prompt-file")]
