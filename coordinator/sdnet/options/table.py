"""The field table: everything that can be asked of one `generate` call. `Options` checks the values.

Each attribute is one row. Flags, job file columns, grids, records, the server's queue and Ray all follow
from the rows. A row gives the default, the reader, the usage, the page's label and the help, and then whichever other
columns of `Field` apply.
"""

# `option` returns a dataclass field, which ruff cannot see.
# ruff: noqa: RUF009
from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from sdnet.options.adetailer import read_ad_args
from sdnet.options.controls import PREPROCESSORS, Control, read_controls
from sdnet.options.fields import (
    CONTROLNETS,
    DETECTORS,
    FROM_PICTURE,
    HIRES,
    IP_ADAPTER,
    MODEL,
    PLACEMENT,
    PROMPTING,
    REPAIR,
    SAMPLING,
    SAVING,
    TILES,
    UPSCALING,
    FieldKind,
    Scope,
)
from sdnet.options.ip_adapters import read_counts, read_strengths
from sdnet.options.parts import (
    MAX_BATCH,
    MAX_IP_ADAPTERS,
    MAX_PROMPT_CHARACTERS,
    MAX_REFERENCES,
    MAX_SEED,
    MAX_SIDE,
    MAX_STEPS,
    MAX_UPSCALED_SIDE,
    MIN_SIDE,
    UPSCALERS,
    FileName,
    Lora,
    PictureSource,
    PromptFile,
    read_anchor,
    read_axes,
    read_background,
    read_fill,
    read_loras,
    read_pictures,
    read_prompt_files,
    read_sigmas,
    read_steps,
    read_upscaler,
)
from sdnet.options.values import (
    MOST_PATCHES,
    choice,
    joined,
    kernel_modes,
    number,
    or_unset,
    path,
    picture,
    several,
    switch,
    text,
    whole,
)

DEFAULT_MODEL = "stable-diffusion-v1-5/stable-diffusion-v1-5"
UPSCALE = "upscale"  # the mode that only enlarges `init_img`
ADETAILER = "adetailer"  # the mode that only repairs it
QUANTISED_TYPES = ("q8_0", "q4_0")
PROMPT_SYNTAXES = ("sdnet", "a1111", "a1111-1.5", "sd.cpp", "comfyui", "plain", "sdnet-1")

_prompt = text(MAX_PROMPT_CHARACTERS)
_side = whole(1, MAX_SIDE)
_upscaled_side = or_unset(whole(1, MAX_UPSCALED_SIDE))
_rng = choice("cpu", "cuda")
_emphasis = choice("original", "no-norm", "ignore", "none", **{"no norm": "no-norm"})
_TYPE_ALIASES = {"fp32": "f32", "fp16": "f16", "float32": "f32", "float16": "f16", "bfloat16": "bf16"}
_precision = choice("auto", "f32", "f16", "bf16", *QUANTISED_TYPES, **_TYPE_ALIASES)
_DETECTOR: dict[str, Any] = {"kind": FieldKind.MODEL_FILE, "file_kind": "detector"}


@dataclass(frozen=True, kw_only=True)
class OptionTable:
    # fmt: off
    prompt: str = PROMPTING.option(
        "", _prompt, "-p TEXT", "Prompt",
        "what to draw; takes (word:1.2), [a:b:0.5], AND, <lora:name:0.8>, {a|b}, __file__", kind=FieldKind.PROMPT)
    negative_prompt: str = PROMPTING.option(
        "", _prompt, "-n TEXT", "Negative prompt", "what to avoid", aliases=("negative",), kind=FieldKind.PROMPT)
    prompt_syntax: str | None = PROMPTING.option(
        None, choice(*PROMPT_SYNTAXES), "TOOL", "Prompt syntax",
        "sdnet (default for SD), a1111, a1111-1.5, sd.cpp, comfyui or plain (for the rest)")
    emphasis: str = PROMPTING.option(
        "original", _emphasis, "MODE", "Emphasis", "how weights act: original (default), no-norm, ignore or none")
    pad_prompts: bool = PROMPTING.option(
        True, switch, "", "Pad prompts", "leave the shorter prompt short, as other tools do")
    clip_skip: int | None = PROMPTING.option(
        None, or_unset(whole(1, 32)), "N", "Clip skip",
        "1 uses the text encoder's last layer, 2 the one before (default: the model's own)")
    wildcards_dir: FileName | None = PROMPTING.option(
        None, path, "FOLDER", "Wildcards folder", "the lists that __name__ draws from (default: ~/.sdnet/wildcards)",
        kind=FieldKind.FOLDER, file_kind="wildcards", scope=Scope.SERVER, incidental=True)
    vary: tuple[str, ...] = PROMPTING.option(
        (), read_axes, "OPTION=A,B,C", "Grid",
        "draw a labelled grid, as in cfg-scale=3,5,7 or seed=1-4; may be repeated",
        scope=Scope.RUN, repeats=True, in_upscale=True, per_request=True)
    mode: str = PROMPTING.option(
        "img_gen", choice("img_gen", UPSCALE, ADETAILER, txt2img="img_gen", img2img="img_gen"), "-M MODE", "Mode",
        "adetailer only repairs the start picture's faces, and upscale only enlarges it (default: img_gen)",
        fixed=True, in_upscale=True)

    model: FileName = MODEL.option(
        DEFAULT_MODEL, path, "-m MODEL", "Model",
        f"a file, a diffusers folder, a hub id or 'demo' (default: {DEFAULT_MODEL})",
        kind=FieldKind.MODEL_FILE, file_kind="model", of_model=True)
    vae: FileName | None = MODEL.option(
        None, path, "FILE", "VAE", "the VAE of --diffusion-model, or one in place of the model's",
        kind=FieldKind.MODEL_FILE, file_kind="VAE", of_model=True)
    taesd: FileName | None = MODEL.option(
        None, path, "--tae FILE", "Tiny autoencoder", "a tiny autoencoder in place of the VAE: quicker and rougher",
        kind=FieldKind.MODEL_FILE, file_kind="TAESD", of_model=True, server_only=True)
    diffusion_model: FileName | None = MODEL.option(
        None, path, "FILE", "Denoiser",
        "a denoiser alone: FLUX.2 klein, Z-Image, FLUX 3 klein, Qwen-Image 2.1 or a UNet",
        kind=FieldKind.MODEL_FILE, file_kind="model", of_model=True, server_only=True)
    llm: FileName | None = MODEL.option(
        None, path, "--qwen2vl FILE", "Text encoder", "its Qwen3 text encoder",
        kind=FieldKind.MODEL_FILE, file_kind="text encoder", of_model=True)
    llm_vision: FileName | None = MODEL.option(
        None, path, "--llm_vision --qwen2vl_vision FILE", "Vision tower",
        "a GGUF encoder's vision tower, for Qwen-Image's references",
        kind=FieldKind.MODEL_FILE, file_kind="text encoder", of_model=True)
    clip_l: FileName | None = MODEL.option(
        None, path, "--clip_l FILE", "CLIP-L", "a UNet's text encoder",
        kind=FieldKind.MODEL_FILE, file_kind="text encoder", of_model=True, server_only=True)
    clip_g: FileName | None = MODEL.option(
        None, path, "--clip_g FILE", "CLIP-G", "SDXL's second text encoder",
        kind=FieldKind.MODEL_FILE, file_kind="text encoder", of_model=True, server_only=True)
    prediction: str | None = MODEL.option(
        None, choice("eps", "v", epsilon="eps", v_prediction="v"), "eps|v", "Prediction",
        "what the UNet predicts (default: detected)")
    lora: tuple[Lora, ...] = MODEL.option(
        (), read_loras, "FILE[:WEIGHT]", "LoRA",
        "apply a LoRA; a further :te=X is the text encoder's weight; may be repeated",
        kind=FieldKind.MODEL_FILE, file_kind="LoRA", repeats=True)
    models_dir: FileName | None = MODEL.option(
        None, path, "FOLDER", "Models folder", "A1111's or ComfyUI's models folder, where bare names are looked up",
        kind=FieldKind.FOLDER, scope=Scope.SERVER, in_upscale=True, incidental=True)
    lora_model_dir: FileName | None = MODEL.option(
        None, path, "FOLDER", "LoRA folder", "where <lora:name:weight> tags are looked up",
        kind=FieldKind.FOLDER, file_kind="LoRA", scope=Scope.SERVER)
    embd_dir: FileName | None = MODEL.option(
        None, path, "FOLDER", "Embeddings folder", "textual inversions, each used by its file's name in a prompt",
        kind=FieldKind.FOLDER, file_kind="embedding", scope=Scope.SERVER)
    prompt_files: tuple[PromptFile, ...] = MODEL.option(
        (), read_prompt_files, None, "Files of the prompt", "the file that each LoRA tag or textual inversion means",
        scope=Scope.RUN, incidental=True)
    controls: tuple[Control, ...] = CONTROLNETS.option(
        (), read_controls, None, "ControlNets", "the ControlNets, whose own rows are in `Control`", fixed=True)

    width: int | None = SAMPLING.option(
        None, _side, "-W N", "Width", "in pixels (default: the input picture's, or the model's own)")
    height: int | None = SAMPLING.option(
        None, _side, "-H N", "Height", "as --width")
    seed: int = SAMPLING.option(
        42, whole(-MAX_SEED, MAX_SEED), "-s N", "Seed", "a negative seed is drawn at random (default: 42)",
        in_upscale=True, per_request=True)
    subseed: int = SAMPLING.option(
        0, whole(-MAX_SEED, MAX_SEED - MAX_BATCH), "N", "Variation seed",
        "a second seed, whose noise is mixed in; a batch counts it up (default: 0)",
        aliases=("variation_seed",), needs="subseed_strength", per_request=True)
    subseed_strength: float = SAMPLING.option(
        0.0, number(0, 1), "X", "Variation strength", "0 is the seed's picture, 1 the subseed's (default: 0)",
        aliases=("variation_strength",))
    batch_count: int = SAMPLING.option(
        1, whole(1, MAX_BATCH), "-b N", "Pictures", "pictures to draw, with seeds counting up (default: 1)",
        scope=Scope.RUN, incidental=True, per_request=True)
    rng: str = SAMPLING.option(
        "cpu", _rng, "cpu|cuda", "Noise source", "torch's CPU noise (default), or A1111's")
    sampler_rng: str | None = SAMPLING.option(
        None, _rng, "cpu|cuda", "Sampler's noise source", "for the noise that a sampler adds (default: as --rng)")
    eta_noise_seed_delta: int = SAMPLING.option(
        0, whole(-MAX_SEED, MAX_SEED), "N", "Eta noise seed delta", "added to the seed for that noise (default: 0)",
        aliases=("ensd",))

    preset: str | None = SAMPLING.option(
        None, text(100), "NAME", "Preset",
        "sampler, schedule, steps and guidance for LCM, Hyper-SD, Turbo and base models")
    steps: int | None = SAMPLING.option(
        None, whole(1, MAX_STEPS), "N", "Steps", "default: the model's own, 20 for Stable Diffusion", of_preset=True)
    cfg_scale: float | None = SAMPLING.option(
        None, number(0, 100), "X", "Guidance",
        "guidance; 1 skips the negative prompt and halves the work (default: the model's own, 7 for SD)",
        aliases=("cfg",), of_preset=True)
    sampling_method: str | None = SAMPLING.option(
        None, text(100), "NAME", "Sampler", "euler (default), euler_a, dpm++2m and more, by any tool's name",
        aliases=("sampler",), of_preset=True)
    scheduler: str | None = SAMPLING.option(
        None, text(100), "--schedule NAME", "Schedule",
        "karras, discrete, exponential and others (default: to suit the sampler)", of_preset=True)
    eta: float | None = SAMPLING.option(
        None, number(0, 10), "X", "Eta", "how much fresh noise a sampler adds (default: the sampler's own)",
        of_preset=True)
    sigmas: tuple[float, ...] = SAMPLING.option(
        (), read_sigmas, "A,B,C", "Noise levels", "the noise levels themselves, in place of --scheduler and --steps",
        of_preset=True)
    discard_penultimate_sigma: bool | None = SAMPLING.option(
        None, switch, "", "Skip the last noise level", "skip the last level before zero (default: for some samplers)")
    sgm_noise_multiplier: bool = SAMPLING.option(
        False, switch, "", "SGM noise multiplier", "start from slightly more noise, as ComfyUI does")
    flow_shift: float | None = SAMPLING.option(
        None, or_unset(number(0.01, 100)), "X", "Flow shift",
        "more of a flow model's steps at high noise (default: the model's own)")

    ref_image: tuple[PictureSource, ...] = FROM_PICTURE.option(
        (), read_pictures, "-r FILE", "Reference pictures",
        "a picture to edit or draw from, for FLUX and Qwen-Image; may be repeated",
        kind=FieldKind.PICTURE, repeats=True, per_request=True)
    ref_preprocess: tuple[str, ...] = FROM_PICTURE.option(
        (), several(choice("none", *PREPROCESSORS, openpose="pose", auto="none"), MAX_REFERENCES, "none"), "KIND",
        "Reference's preprocessor", "what --preprocess means after -r: one kind for each reference, or one for all",
        hidden=True, repeats=True, needs="ref_image")
    init_img: PictureSource | None = FROM_PICTURE.option(
        None, picture, "-i FILE", "Start picture", "the picture to start from, or a folder of them",
        aliases=("init_image",), kind=FieldKind.PICTURE, goes_with="mask", in_upscale=True, per_request=True)
    strength: float | None = FROM_PICTURE.option(
        None, number(0, 1), "X", "Strength",
        "0 keeps it, 1 replaces it (default: 0.75, or 1 with a mask on an inpainting model)", needs="init_img")
    mask: PictureSource | None = FROM_PICTURE.option(
        None, picture, "FILE", "Mask", "white is repainted, black is kept", kind=FieldKind.PICTURE, per_request=True)
    mask_invert: bool = FROM_PICTURE.option(
        False, switch, "", "Invert the mask", "keep what the mask marks, and repaint the rest")
    mask_blur: float = FROM_PICTURE.option(
        0.0, number(0, 256), "PIXELS", "Soft edge", "soften the mask's edge (default: 0)", needs="mask")
    mask_fill: str = FROM_PICTURE.option(
        "original", read_fill, "FILL", "Masked content",
        "what the masked part starts as: original (default), colours, grey or noise", needs="mask")
    only_masked: bool | None = FROM_PICTURE.option(
        None, switch, "", "Only the masked area",
        "draw the masked region alone, at the model's size (default: for large pictures)",
        off_help="draw the whole picture", needs="mask")
    only_masked_padding: int = FROM_PICTURE.option(
        32, whole(0, 1 << 16), "PIXELS", "Margin", "of surroundings that are drawn with it (default: 32)", needs="mask")
    outpaint: bool = FROM_PICTURE.option(
        False, switch, "", "Extend the picture", "extend the start picture to -W and -H, in place of cropping it")
    outpaint_anchor: str = FROM_PICTURE.option(
        "centre", read_anchor, "SIDE", "Keep it at",
        "where the start picture stays: centre (default), left, right, top, bottom or X,Y", needs="outpaint")
    remove_background: bool | str = FROM_PICTURE.option(
        False, read_background, "", "Remove the background",
        "cut the result's subject out; --remove-background=mask repaints the start picture's background",
        upscale_help="cut the subject out", in_upscale=True)

    ip_adapter: tuple[FileName, ...] = IP_ADAPTER.option(
        (), several(path, MAX_IP_ADAPTERS), "FILE", "IP-Adapter", "base, plus or FaceID, for SD 1.5 or SDXL",
        kind=FieldKind.MODEL_FILE, file_kind="IP-Adapter", repeats=True, bare_if_single=True,
        goes_with="ip_adapter_image")
    clip_vision: tuple[FileName, ...] = IP_ADAPTER.option(
        (), several(path, MAX_IP_ADAPTERS), "--clip_vision FILE", "Image encoder",
        "an image encoder; each adapter takes the first that suits it",
        kind=FieldKind.MODEL_FILE, file_kind="image encoder", repeats=True, bare_if_single=True, needs="ip_adapter")
    ip_adapter_image: tuple[PictureSource, ...] = IP_ADAPTER.option(
        (), read_pictures, "FILE", "IP-Adapter pictures",
        "a picture whose subject, style or face to follow; may be repeated",
        kind=FieldKind.PICTURE, repeats=True, goes_with="ip_adapter", per_request=True)
    ip_adapter_strength: tuple[float, ...] = IP_ADAPTER.option(
        (1.0,), read_strengths, "X", "Influence", "default: 1",
        repeats=True, bare_if_single=True, needs="ip_adapter")
    ip_adapter_counts: tuple[int, ...] = IP_ADAPTER.option(
        (), read_counts, "A,B", "Pictures of each IP-Adapter",
        "how many of the pictures each of several adapters has", hidden=True, fixed=True, needs="ip_adapter")

    ad_model: FileName | None = REPAIR.option(
        None, path, "FILE", "Repair what this finds", "redraw what it finds: yunet for faces, or a YOLO in ONNX",
        kind=FieldKind.MODEL_FILE, file_kind="detector")
    ad_prompt: str = REPAIR.option(
        "", _prompt, "TEXT", "Repair prompt", "takes [PROMPT], [SEP] and [SKIP] (default: the picture's prompt)",
        kind=FieldKind.PROMPT, needs="ad_model")
    ad_negative_prompt: str = REPAIR.option(
        "", _prompt, "TEXT", "Repair negative prompt", "default: the picture's",
        kind=FieldKind.PROMPT, needs="ad_model")
    extra_ad_args: str = REPAIR.option(
        "", read_ad_args, "K=V,...", "Repair settings", "such as denoising_strength=0.4,confidence=0.6",
        repeats=True, needs="ad_model")
    ad_model_2: FileName | None = REPAIR.option(
        None, path, "FILE", "Second repair", "a second detector, such as one for hands; each flag above has its -2",
        kind=FieldKind.MODEL_FILE, file_kind="detector")
    ad_prompt_2: str = REPAIR.option(
        "", _prompt, "TEXT", "Second repair's prompt", "its prompt",
        kind=FieldKind.PROMPT, hidden=True, needs="ad_model_2")
    ad_negative_prompt_2: str = REPAIR.option(
        "", _prompt, "TEXT", "Second repair's negative prompt", "its negative prompt",
        kind=FieldKind.PROMPT, hidden=True, needs="ad_model_2")
    extra_ad_args_2: str = REPAIR.option(
        "", read_ad_args, "K=V,...", "Second repair's settings", "its settings",
        repeats=True, hidden=True, needs="ad_model_2")

    face_detector: FileName | None = DETECTORS.option(
        None, path, "FILE", "Face detector", "YuNet, which finds the face for FaceID", **_DETECTOR)
    face_encoder: FileName | None = DETECTORS.option(
        None, path, "FILE", "Face encoder", "your own ArcFace for FaceID, such as InsightFace's w600k_r50.onnx",
        aliases=("arcface",), **_DETECTOR)
    person_detector: FileName | None = DETECTORS.option(
        None, path, "FILE", "Person detector", "YOLOX, which finds the people for a pose", **_DETECTOR)
    pose_detector: FileName | None = DETECTORS.option(
        None, path, "FILE", "Pose detector", "DWPose, or another whole-body RTMPose", **_DETECTOR)
    depth_detector: FileName | None = DETECTORS.option(
        None, path, "FILE", "Depth detector", "Depth Anything V2", **_DETECTOR)
    lineart_detector: FileName | None = DETECTORS.option(
        None, path, "FILE", "Line art detector", "Informative Drawings", **_DETECTOR)
    background_detector: FileName | None = DETECTORS.option(
        None, path, "FILE", "Background detector", "BiRefNet", needs="remove_background", in_upscale=True, **_DETECTOR)

    tiled: bool | None = TILES.option(
        None, switch, "", "Redraw in tiles",
        "redraw --init-img, or the hires pass, tile by tile (default: above 4096x4096)")
    tile_size: int | None = TILES.option(
        None, or_unset(whole(MIN_SIDE, MAX_SIDE)), "PIXELS", "Tile size", "default: the model's size", needs="tiled")
    tile_overlap: int | None = TILES.option(
        None, whole(0, 1024), "PIXELS", "Overlap", "the least that neighbours share (default: an eighth of a tile)",
        needs="tiled")

    upscale_model: FileName | None = UPSCALING.option(
        None, read_upscaler, "FILE", "Upscaler", "an ESRGAN or Real-ESRGAN network that enlarges the finished picture",
        kind=FieldKind.MODEL_FILE, file_kind="upscaler", in_upscale=True)
    upscale_repeats: int = UPSCALING.option(
        1, whole(1, 8), "N", "Upscale repeats", "run it so many times (default: 1)",
        needs="upscale_model", in_upscale=True)
    upscale_scale: float | None = UPSCALING.option(
        None, number(0.1, 64), "X", "Scale",
        "resize its result to so many times the picture (default: the network's own)",
        needs="upscale_model", in_upscale=True)
    upscale_width: int | None = UPSCALING.option(
        None, _upscaled_side, "N", "Upscale to width",
        "the result's width, in place of --upscale-scale; the height keeps the picture's shape", in_upscale=True)
    upscale_height: int | None = UPSCALING.option(
        None, _upscaled_side, "N", "Upscale to height",
        "its height; with both sides, the picture covers them and is cropped", in_upscale=True)
    upscale_tile_size: int | None = UPSCALING.option(
        None, or_unset(whole(32, 2048)), "PIXELS", "Upscaler's tile size", "default: 256",
        needs="upscale_model", in_upscale=True)
    upscalers_dir: FileName | None = UPSCALING.option(
        None, path, "FOLDER", "Upscalers folder", "where an upscaler's bare name is looked up",
        aliases=("hires_upscalers_dir",), kind=FieldKind.FOLDER, file_kind="upscaler", scope=Scope.SERVER,
        in_upscale=True)

    hires: bool = HIRES.option(
        False, switch, "", "Hires fix", "enlarge the picture and sample it again")
    hires_scale: float = HIRES.option(
        2.0, number(1, 8), "X", "Hires scale", "default: 2")
    hires_width: int | None = HIRES.option(
        None, or_unset(_side), "N", "Hires width", "in place of --hires-scale")
    hires_height: int | None = HIRES.option(
        None, or_unset(_side), "N", "Hires height", "in place of --hires-scale")
    hires_steps: int | None = HIRES.option(
        None, or_unset(whole(1, MAX_STEPS)), "N", "Hires steps", "default: as --steps")
    hires_denoising_strength: float = HIRES.option(
        0.7, number(0.01, 1), "X", "Redraw", "default: 0.7")
    hires_upscaler: str = HIRES.option(
        "Latent", read_upscaler, "NAME", "Enlarge first with", f"{', '.join(UPSCALERS)}, or an upscaler's file",
        kind=FieldKind.MODEL_FILE, file_kind="upscaler")
    hires_cfg_scale: float | None = HIRES.option(
        None, number(0, 100), "X", "Hires guidance", "default: as --cfg-scale, and so for the rest")
    hires_sampling_method: str | None = HIRES.option(
        None, text(100), "NAME", "Hires sampler", "the second pass's sampler", aliases=("hires_sampler",))
    hires_scheduler: str | None = HIRES.option(
        None, text(100), "NAME", "Hires schedule", "its schedule")
    hires_sigmas: tuple[float, ...] = HIRES.option(
        (), read_sigmas, "A,B,C", "Hires noise levels", "or its noise levels")
    hires_prompt: str = HIRES.option(
        "", _prompt, "TEXT", "Hires prompt", "its prompt", kind=FieldKind.PROMPT)
    hires_negative_prompt: str = HIRES.option(
        "", _prompt, "TEXT", "Hires negative prompt", "its negative prompt", kind=FieldKind.PROMPT)

    type: str = PLACEMENT.option(
        "auto", _precision, "TYPE", "Precision",
        "f32, f16 or bf16 to compute in it, or q8_0 or q4_0 to quantise plain weights (default: auto)",
        upscale_help="f32, f16 or bf16 to compute in it (default: auto)", in_upscale=True, server_only=True)
    vae_tiling: bool = PLACEMENT.option(
        False, switch, "", "VAE tiling", "run the VAE in tiles (default: only when it does not fit)")
    conv_direct: str = PLACEMENT.option(
        "auto", kernel_modes, "MODES", "Direct convolution", "on, off or auto, with overrides such as auto,vae=off",
        upscale_help="on, off or auto", repeats=True, fixed=True, in_upscale=True, of_machine=True, incidental=True,
        server_only=True)
    flash_attn: str = PLACEMENT.option(
        "auto", kernel_modes, "MODES", "Flash attention", "as --conv-direct",
        repeats=True, fixed=True, of_machine=True, incidental=True, server_only=True)
    place: str = PLACEMENT.option(
        "", joined, "PLACES", "Placement",
        "such as unet=phone,vae=cpu; a+b+c share a module (default: the planner's choice)",
        upscale_help="such as phone+laptop (default: every worker)",
        scope=Scope.SERVER, repeats=True, in_upscale=True, incidental=True)
    split: str = PLACEMENT.option(
        "auto", choice("auto", "guidance", "layers", "tokens", "patches"), "METHOD", "Split",
        "how workers share the denoiser: guidance, layers, tokens or patches (default: auto)",
        scope=Scope.SERVER, incidental=True)
    patches: int | None = PLACEMENT.option(
        None, or_unset(whole(1, MOST_PATCHES)), "N", "Patches",
        "draw in so many patches, which changes the picture (default: with --split patches, by the workers)")
    exact_steps: int | None = PLACEMENT.option(
        None, or_unset(whole(1, MAX_STEPS)), "N", "Exact steps",
        "the first steps, which are not drawn in patches (default: 1, or more for few steps)")
    exact_at: tuple[int, ...] = PLACEMENT.option(
        (), read_steps, "A,B,C", "Further exact steps", "later steps that are exact too", fixed=True)
    failover: bool = PLACEMENT.option(
        True, switch, "", "Failover", "fail, rather than move a placed module, when its worker is lost",
        upscale_help="fail, rather than move its tiles, when a placed worker is lost",
        scope=Scope.SERVER, in_upscale=True, incidental=True)

    # Each command declares its own -o, since `farm` and `serve` take a folder there. In Python, None saves nothing.
    output: FileName | None = SAVING.option(
        None, path, None, "Output", "a .png, .jpg or .webp file, or a folder (default: a new name here)",
        scope=Scope.RUN, in_upscale=True, incidental=True, server_only=True)
    output_format: str | None = SAVING.option(
        None, choice("png", "jpeg", "webp", jpg="jpeg"), "--format FORMAT", "File type",
        "png, jpeg or webp, for names that have no ending of their own (default: png)",
        scope=Scope.RUN, in_upscale=True, incidental=True, server_only=True)
    quality: int | None = SAVING.option(
        None, whole(1, 100), "--compression-quality N", "Quality", "of a JPEG or WebP, from 1 to 100 (default: 95)",
        scope=Scope.RUN, in_upscale=True, server_only=True)
    disable_image_metadata: bool = SAVING.option(
        False, switch, "", "Save without settings", "save the pixels alone, without the settings",
        scope=Scope.RUN, in_upscale=True, server_only=True)
    embed_inputs: bool = SAVING.option(
        False, switch, "", "Embed the input pictures",
        "put the input pictures in the result, so that --from needs none on another machine",
        scope=Scope.RUN, in_upscale=True, incidental=True, server_only=True)
    # fmt: on
