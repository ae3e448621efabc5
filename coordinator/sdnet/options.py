"""Everything that can be asked of one `generate` call, checked as soon as it is stated."""

# `option` returns a dataclass field, which ruff cannot see.
# ruff: noqa: RUF009
from __future__ import annotations

import dataclasses
import difflib
import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

from sdnet import values
from sdnet.option_parts import (
    CONTROL_FLAGS,
    MAX_CONTROLS,
    MAX_LORAS,
    Control,
    FileName,
    Lora,
    OptionError,
    PictureSource,
    PromptFile,
    flag_of,
    listed,
    merge_controls,
    option,
    read_controls,
    read_fields,
    read_loras,
    read_prompt_files,
)
from sdnet.values import Reader, choice, number, whole

__all__ = ["MAX_CONTROLS", "MAX_LORAS", "Control", "FileName", "Lora", "OptionError", "Options", "PictureSource"]

DEFAULT_MODEL = "stable-diffusion-v1-5/stable-diffusion-v1-5"
MAX_PROMPT_CHARACTERS = 20_000
MIN_SIDE, MAX_SIDE = 64, 8192
MAX_PIXELS = 4096 * 4096
MAX_STEPS = 1000
MAX_BATCH = 1000
MAX_SEED = 2**63 - 1
MAX_REFERENCES = 10
MAX_AXES = 3
SIDES = ("width", "height", "hires_width", "hires_height")
UPSCALE = "upscale"  # the mode that only enlarges `init_img`
QUANTISED_TYPES = ("q8_0", "q4_0")
SEPARATE_FILES = ("diffusion_model", "llm", "llm_vision", "clip_l", "clip_g")
MODEL_FILES = ("model", "vae", "taesd", *SEPARATE_FILES)
PROMPT_OPTIONS = ("prompt", "negative_prompt", "hires_prompt", "hires_negative_prompt")
PROMPT_SYNTAXES = ("sdnet", "a1111", "a1111-1.5", "sd.cpp", "comfyui", "plain", "sdnet-1")
UPSCALERS = ("Latent", "Latent (nearest)", "Latent (nearest-exact)", "Latent (bicubic)", "Lanczos", "Nearest")


def _references(value: Any) -> tuple[PictureSource, ...]:
    if len(pictures := listed(value)) > MAX_REFERENCES:
        raise ValueError(f"may be given {MAX_REFERENCES} times, not {len(pictures)}")
    return tuple(map(values.picture, pictures))


def _axes(value: Any) -> tuple[str, ...]:
    """Each is OPTION=A,B,C. A prompt's {red|blue} does not divide a cell."""
    if isinstance(value, Mapping):
        value = [f"{name}={values.commas(each)}" for name, each in value.items()]
    elif isinstance(value, str):
        value = re.split(r"\|(?=[\w -]{1,40}=)", value) if value.strip() else []
    if len(axes := listed(value)) > MAX_AXES:
        raise ValueError(f"may be given {MAX_AXES} times, not {len(axes)}")
    return tuple(values.text(MAX_PROMPT_CHARACTERS)(axis).strip() for axis in axes)


def _upscaler(value: Any) -> str:
    """One of `UPSCALERS`, or else a network's file."""
    name = values.path(value)
    plain = re.sub(r" \(antialiased\)| antialiased", "", name.strip().lower())  # which acts only when shrinking
    return next((known for known in UPSCALERS if known.lower() == plain), name)


def _sigmas(value: Any) -> tuple[float, ...]:
    entries = value.strip("[] ").replace(",", " ").split() if isinstance(value, str) else listed(value)
    levels = tuple(map(number(0, 1e6), entries[: MAX_STEPS + 2]))
    if levels and not (1 < len(levels) <= MAX_STEPS + 1 and all(a > b for a, b in pairwise(levels))):
        raise ValueError(f"takes 2 to {MAX_STEPS + 1} falling levels, as in 14.6,7.8,3.5,0, not {values.shown(value)}")
    return levels


def _fill(value: Any) -> str:
    if isinstance(value, str) and re.fullmatch(r"noise:[0-9]{1,19}", value):
        return value
    return str(choice("original", "colours", "grey", "noise", colors="colours", fill="colours", gray="grey")(value))


_side = whole(MIN_SIDE, MAX_SIDE)
_rng = choice("cpu", "cuda")


def _or_unset(read: Reader) -> Reader:
    """stable-diffusion.cpp writes 0 or -1 for 'not given'."""
    return lambda value: None if isinstance(value, int | str) and value in (0, -1, "0", "-1") else read(value)


def _modes(value: Any) -> str:
    modes = values.per_module(value)
    return ",".join(f"{module}={mode}" if module else mode for module, mode in sorted(modes.items()))


_precision = choice(
    "auto",
    "f32",
    "f16",
    "bf16",
    *QUANTISED_TYPES,
    fp32="f32",
    fp16="f16",
    float32="f32",
    float16="f16",
    bfloat16="bf16",
)


@dataclass(frozen=True, kw_only=True)
class Options:
    """Each field is the `generate` flag of the same name. None leaves the choice to the model or the preset."""

    prompt: str = option("", values.text(MAX_PROMPT_CHARACTERS))
    negative_prompt: str = option("", values.text(MAX_PROMPT_CHARACTERS))
    prompt_syntax: str | None = option(None, choice(*PROMPT_SYNTAXES))
    emphasis: str = option("original", choice("original", "no-norm", "ignore", "none", **{"no norm": "no-norm"}))
    pad_prompts: bool = option(True, values.switch)
    clip_skip: int | None = option(None, _or_unset(whole(1, 32)))
    wildcards_dir: FileName | None = option(None, values.path)
    vary: tuple[str, ...] = option((), _axes)
    mode: str = option("img_gen", choice("img_gen", UPSCALE, txt2img="img_gen", img2img="img_gen"))

    model: FileName = option(DEFAULT_MODEL, values.path)
    vae: FileName | None = option(None, values.path)
    taesd: FileName | None = option(None, values.path)
    diffusion_model: FileName | None = option(None, values.path)
    llm: FileName | None = option(None, values.path)
    llm_vision: FileName | None = option(None, values.path)
    clip_l: FileName | None = option(None, values.path)
    clip_g: FileName | None = option(None, values.path)
    prediction: str | None = option(None, choice("eps", "v", epsilon="eps", v_prediction="v"))
    lora: tuple[Lora, ...] = option((), read_loras)
    models_dir: FileName | None = option(None, values.path)
    lora_model_dir: FileName | None = option(None, values.path)
    embd_dir: FileName | None = option(None, values.path)
    prompt_files: tuple[PromptFile, ...] = option((), read_prompt_files)
    controls: tuple[Control, ...] = option((), read_controls)

    width: int | None = option(None, _side)
    height: int | None = option(None, _side)
    seed: int = option(42, whole(-MAX_SEED, MAX_SEED))  # a negative one is drawn at random
    subseed: int = option(0, whole(-MAX_SEED, MAX_SEED - MAX_BATCH))  # the same
    subseed_strength: float = option(0.0, number(0, 1))
    batch_count: int = option(1, whole(1, MAX_BATCH))
    rng: str = option("cpu", _rng)
    sampler_rng: str | None = option(None, _rng)
    eta_noise_seed_delta: int = option(0, whole(-MAX_SEED, MAX_SEED))

    preset: str | None = option(None, values.text(100))
    steps: int | None = option(None, whole(1, MAX_STEPS))
    cfg_scale: float | None = option(None, number(0, 100))
    sampling_method: str | None = option(None, values.text(100))
    scheduler: str | None = option(None, values.text(100))
    eta: float | None = option(None, number(0, 10))
    sigmas: tuple[float, ...] = option((), _sigmas)
    discard_penultimate_sigma: bool | None = option(None, values.switch)
    sgm_noise_multiplier: bool = option(False, values.switch)
    flow_shift: float | None = option(None, _or_unset(number(0.01, 100)))

    ref_image: tuple[PictureSource, ...] = option((), _references)
    init_img: PictureSource | None = option(None, values.picture)
    strength: float | None = option(None, number(0, 1))
    mask: PictureSource | None = option(None, values.picture)
    mask_blur: float = option(0.0, number(0, 256))
    mask_fill: str = option("original", _fill)
    only_masked: bool | None = option(None, values.switch)
    only_masked_padding: int = option(32, whole(0, 1 << 16))

    ip_adapter: FileName | None = option(None, values.path)
    clip_vision: FileName | None = option(None, values.path)
    ip_adapter_image: tuple[PictureSource, ...] = option((), _references)
    ip_adapter_strength: float = option(1.0, number(-10, 10))

    tiled: bool | None = option(None, values.switch)
    tile_size: int | None = option(None, _or_unset(_side))
    tile_overlap: int | None = option(None, whole(0, 1024))

    upscale_model: FileName | None = option(None, _upscaler)
    upscale_repeats: int = option(1, whole(1, 8))
    upscale_scale: float | None = option(None, number(0.1, 64))
    upscale_tile_size: int | None = option(None, _or_unset(whole(32, 2048)))
    upscalers_dir: FileName | None = option(None, values.path)

    hires: bool = option(False, values.switch)
    hires_scale: float = option(2.0, number(1, 8))
    hires_width: int | None = option(None, _or_unset(_side))
    hires_height: int | None = option(None, _or_unset(_side))
    hires_steps: int | None = option(None, _or_unset(whole(1, MAX_STEPS)))
    hires_denoising_strength: float = option(0.7, number(0.01, 1))
    hires_upscaler: str = option("Latent", _upscaler)
    hires_cfg_scale: float | None = option(None, number(0, 100))
    hires_sampling_method: str | None = option(None, values.text(100))
    hires_scheduler: str | None = option(None, values.text(100))
    hires_sigmas: tuple[float, ...] = option((), _sigmas)
    hires_prompt: str = option("", values.text(MAX_PROMPT_CHARACTERS))  # empty is the first pass's
    hires_negative_prompt: str = option("", values.text(MAX_PROMPT_CHARACTERS))

    type: str = option("auto", _precision)
    vae_tiling: bool = option(False, values.switch)
    conv_direct: str = option("auto", _modes)
    flash_attn: str = option("auto", _modes)
    place: str = option("", values.joined)
    split: str = option("auto", choice("auto", "guidance", "layers", "tokens"))
    failover: bool = option(True, values.switch)

    output: FileName | None = option(None, values.path)  # a file or a folder; None saves nothing
    disable_image_metadata: bool = option(False, values.switch)
    embed_inputs: bool = option(False, values.switch)

    def __post_init__(self) -> None:
        read_fields(self, {"controls": "control_net"})
        width, height, hires_width, hires_height = (getattr(self, name) or MIN_SIDE for name in SIDES)
        check_size(width, height, tiled=self.init_img is not None if self.tiled is None else self.tiled)
        if not self.tiled and max(width * height, hires_width * hires_height) <= MAX_PIXELS:  # tiles cover any size
            self.check_multiples(SIDES, 8)
        if (
            self.init_img is None
            and not (self.tiled or self.vary)
            and any(unit.image is None for unit in self.controls)
        ):
            raise OptionError("each --control-net FILE needs a --control-image FILE")
        if self.seed + self.batch_count - 1 > MAX_SEED:
            raise OptionError(f"the batch's last seed would be above {MAX_SEED}; use a smaller --seed")

    def check_multiples(self, names: Iterable[str], multiple: int, model: str = "") -> None:
        for name in names:
            if (side := getattr(self, name)) and side % multiple:
                lower, whose = side // multiple * multiple, f" for {model}" if model else ""
                raise OptionError(
                    f"--{flag_of(name)} must be a multiple of {multiple}{whose}, "
                    f"such as {lower} or {lower + multiple}, not {side}"
                )

    @property
    def model_files(self) -> tuple[FileName | None, ...]:
        return tuple(getattr(self, name) for name in MODEL_FILES)

    @property
    def main_file(self) -> str:
        """What the model is known by."""
        return os.fspath(self.diffusion_model or self.model)

    @property
    def quantise(self) -> str:
        """The type that plain weights are stored in, if `type` is such a one."""
        return self.type if self.type in QUANTISED_TYPES else ""

    @property
    def compute_type(self) -> str:
        return "auto" if self.quantise else self.type

    def seeds(self, index: int) -> tuple[int, int]:
        """The seed and the subseed of a picture in the batch. As in A1111, variations all keep the seed."""
        return (self.seed, self.subseed + index) if self.subseed_strength else (self.seed + index, self.subseed)

    @classmethod
    def from_dict(cls, given: Mapping[str, Any]) -> Options:
        return cls().updated(given)

    def updated(self, given: Mapping[str, Any]) -> Options:
        """A copy with some options changed. Keys are flags; values may be text; None restores a default."""
        changes = {option_name(key): value for key, value in given.items()}
        if (forbidden := changes.pop("no_failover", None)) is not None:
            changes["failover"] = not Options(failover=forbidden).failover
        hires = {name for name, value in changes.items() if name.startswith("hires_") and value is not None}
        if changes.get("tiled", self.tiled) and changes.get("init_img", self.init_img) is not None:
            hires.discard("hires_upscaler")  # it enlarges the init image for the tiles
        if hires:
            changes.setdefault("hires", True)
        if self.diffusion_model and changes.get("model") and "diffusion_model" not in changes:
            changes = dict.fromkeys((*SEPARATE_FILES, "vae")) | changes  # another model, so its files go with it
        columns = {name: changes.pop(flag) for name, flag in CONTROL_FLAGS.items() if flag in changes}
        if columns:
            changes["controls"] = merge_controls(self.controls, columns)
        changes = {name: _DEFAULTS[name] if value is None else value for name, value in changes.items()}
        return dataclasses.replace(self, **changes)

    def to_dict(self) -> dict[str, Any]:
        """What differs from the defaults, by flag. It is JSON unless a picture was given as bytes or an image."""
        given = {name: getattr(self, name) for name in _DEFAULTS if getattr(self, name) != _DEFAULTS[name]}
        if any(name.startswith("hires_") for name in given):
            given["hires"] = self.hires
        given |= {name: list(value) for name, value in given.items() if isinstance(value, tuple)}
        if self.lora:
            given["lora"] = [str(lora) for lora in self.lora]
        if given.pop("controls", None):
            given |= {flag: [getattr(unit, name) for unit in self.controls] for name, flag in CONTROL_FLAGS.items()}
        return {flag_of(name): value for name, value in given.items()}


_DEFAULTS = {spec.name: spec.default for spec in dataclasses.fields(Options)}
_NAMES = {name: name for name in (*_DEFAULTS, *CONTROL_FLAGS.values(), "no_failover")} | {
    "negative": "negative_prompt",
    "sampler": "sampling_method",
    "cfg": "cfg_scale",
    "controlnet": "control_net",
    "init_image": "init_img",
    "variation_seed": "subseed",
    "variation_strength": "subseed_strength",
    "ensd": "eta_noise_seed_delta",
    "hires_sampler": "hires_sampling_method",
    "hires_upscalers_dir": "upscalers_dir",
}


def _spelt(key: object) -> str:
    return "_".join(str(key)[:100].lower().replace("-", " ").replace("_", " ").split())


def known_option(key: object) -> str | None:
    """The field for a flag or a column's heading, however it is cased and spaced: 'CFG Scale' is cfg_scale."""
    return _NAMES.get(_spelt(key))


def option_name(key: object) -> str:
    """As `known_option`, but it raises with a suggestion, which is slow to find."""
    if name := known_option(key):
        return name
    close = difflib.get_close_matches(_spelt(key), _NAMES, n=1)
    hint = f"did you mean {flag_of(close[0])!r}?" if close else "'sdnet generate --help' lists them"
    raise OptionError(f"{values.shown(key)} is not an option; {hint}")


def check_size(width: int, height: int, tiled: bool = False) -> None:
    if max(width, height) > MAX_SIDE or (width * height > MAX_PIXELS and not tiled):
        raise OptionError(
            f"a picture of {width}x{height} is too large: a side may be {MAX_SIDE}, "
            f"and the whole {MAX_PIXELS:,} pixels (4096x4096) unless it is redrawn in tiles"
        )
