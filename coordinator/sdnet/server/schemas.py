"""The bodies that A1111's clients post. Null means the default. Other fields are for `sdnet.foreign.api` to judge."""

from __future__ import annotations

from typing import Annotated, Any, Literal

from pydantic import AliasChoices, BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from sdnet.options import MAX_LORAS, MAX_REFERENCES, MAX_SIDE, MAX_STEPS, MAX_UPSCALED_SIDE
from sdnet.server.limits import MAX_PICTURES

Side = Annotated[int, Field(ge=1, le=MAX_SIDE, description="In pixels. The picture has exactly this size.")]
Share = Annotated[float, Field(ge=0, le=1)]
Encoded = Annotated[str, Field(description="A picture file in base64, with or without a data: prefix.")]
FILLS = ("colours", "original", "noise", "grey")  # by inpainting_fill
_REFUSED = "Not supported: refused if switched on."


def _several(given: Any) -> Any:
    if isinstance(given, str):
        return [given] if given else []
    return given


class ApiBody(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False, coerce_numbers_to_str=True, protected_namespaces=())

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, given: Any) -> Any:
        return {key: value for key, value in given.items() if value is not None} if isinstance(given, dict) else given


class LoraEntry(ApiBody):
    path: str = Field(validation_alias=AliasChoices("path", "name"), description="As /sdapi/v1/loras lists it.")
    multiplier: float = 1.0
    is_high_noise: bool = Field(False, description=_REFUSED)


class ControlUnit(ApiBody):
    model_config = ConfigDict(extra="allow")

    enabled: bool = True
    model: str = "None"
    module: str = Field("", description="With none at all, a photo is converted for a pose or depth ControlNet.")
    image: Encoded | dict[str, Any] | list[Any] = Field("", validation_alias=AliasChoices("image", "input_image"))
    mask: Encoded = Field("", validation_alias=AliasChoices("mask", "mask_image"))
    weight: float = 1.0
    guidance_start: Share = 0.0
    guidance_end: Share = 1.0
    resize_mode: int | str = "Crop and Resize"
    threshold_a: float = -1
    threshold_b: float = -1
    pixel_perfect: Any = False
    processor_res: Any = Field(-1, description="Edges are found at the size that is drawn, as with pixel_perfect.")
    control_mode: int | str = 0
    hr_option: int | str = 0
    union_control_type: str = "Unknown"
    save_detected_map: bool | None = Field(None, description="By default, a map that a detector made is returned.")


class DrawingRequest(ApiBody):
    model_config = ConfigDict(extra="allow")

    prompt: str = ""
    negative_prompt: str | None = None
    width: Side | None = None
    height: Side | None = None
    steps: int | None = Field(None, ge=1, le=MAX_STEPS)
    cfg_scale: float | None = None
    seed: int = Field(-1, description="-1 draws one at random.")
    subseed: int = Field(-1, description="The variation seed. -1 draws one at random.")
    subseed_strength: float | None = Field(None, le=1, description="Above 0, a batch counts the subseed up instead.")
    batch_size: int = Field(1, ge=1)
    n_iter: int = Field(1, ge=1, description="batch_size times n_iter pictures are drawn, with seeds counting up.")
    sampler_name: str = ""
    sampler_index: str = Field("", description="Used if there is no sampler_name.")
    scheduler: str = ""
    eta: float | None = None
    flow_shift: float | None = None
    clip_skip: int | None = None
    lora: list[LoraEntry] = Field([], max_length=MAX_LORAS, fail_fast=True)
    sigmas: list[float] = Field([], max_length=MAX_STEPS + 1, fail_fast=True)
    sampler_rng: str | None = None
    prompt_syntax: str | None = None
    ref_images: list[Encoded] = Field(
        [],
        max_length=MAX_REFERENCES,
        fail_fast=True,
        validation_alias=AliasChoices("ref_images", "extra_images"),
        description="Pictures to edit or to draw from, for the models that take them.",
    )
    denoising_strength: Share | None = Field(None, description="For img2img and hires fix.")
    override_settings: dict[str, Any] = Field({}, description="Any of the options, for this request alone.")
    override_settings_restore_afterwards: bool = True
    alwayson_scripts: dict[str, Any] = Field(
        {}, description='{"controlnet": {"args": [unit, ...]}}, and the same for "ADetailer".'
    )
    send_images: bool = True
    save_images: bool = Field(False, description="Also keep the pictures in the gallery.")
    script_name: str = Field("", description="A name from /sdapi/v1/scripts, such as X/Y/Z plot.")
    script_args: list[Any] = Field([], max_length=64)

    vary: list[str] | dict[str, Any] | str = Field(
        [], description='Draws a grid, as in ["cfg-scale=3,5,7", "seed=1-4"].'
    )
    upscale_model: str = Field("", description="Enlarges the finished picture, or the one that tiles redraw.")
    upscale_scale: float | None = Field(None, description="By default the network's own.")
    upscale_width: int | None = Field(None, description="The result's width, in place of upscale_scale.")
    upscale_height: int | None = Field(None, description="With both sides, the picture covers them and is cropped.")
    upscale_repeats: int | None = None
    upscale_tile_size: int | None = None
    tiled: bool | None = Field(None, description="Redraw the init image, or the hires pass, tile by tile.")
    tile_size: int | None = None
    tile_overlap: int | None = None
    ip_adapter: str = Field("", description="A name from /controlnet/model_list.")
    ip_adapter_images: Annotated[list[Encoded], BeforeValidator(_several)] = Field(
        [], fail_fast=True, validation_alias=AliasChoices("ip_adapter_images", "ip_adapter_image")
    )
    ip_adapter_strength: float | None = None
    clip_vision: str = Field("", description="Its image encoder. By default the one that suits it.")
    face_encoder: str = Field("", description="FaceID's ArcFace file. By default the one in the models folder.")
    ref_preprocess: Annotated[list[str], BeforeValidator(_several)] = Field(
        [],
        max_length=MAX_REFERENCES,
        fail_fast=True,
        description="pose, depth, lineart, canny or none, for ref_images.",
    )
    remove_background: bool | Literal["mask"] | None = Field(
        None, description='true cuts the result out, and "mask" repaints the background of the init image.'
    )

    restore_faces: bool = Field(False, description=_REFUSED)
    tiling: bool = Field(False, description=_REFUSED)
    styles: list[str] = Field([], fail_fast=True, description=_REFUSED)
    seed_resize_from_w: int = Field(0, description=_REFUSED)
    seed_resize_from_h: int = Field(0, description=_REFUSED)
    s_churn: float = Field(0, description=_REFUSED)
    refiner_checkpoint: str = Field("", description=_REFUSED)
    refiner_switch_at: float = 0

    @model_validator(mode="before")
    @classmethod
    def _drop_idle_arguments(cls, given: Any) -> Any:
        """With no script named, clients leave anything in script_args."""
        is_idle = isinstance(given, dict) and given.get("script_name") in (None, "", "None")
        return given | {"script_args": []} if is_idle else given


class Txt2Img(DrawingRequest):
    enable_hr: bool = False
    hr_scale: float = 2.0
    hr_resize_x: int = 0
    hr_resize_y: int = 0
    hr_upscaler: str = "Latent"
    hr_second_pass_steps: int = Field(0, validation_alias=AliasChoices("hr_second_pass_steps", "hr_steps"))
    hr_cfg: float | None = None
    hr_checkpoint_name: str = Field("", description=_REFUSED)
    hr_sampler_name: str = ""
    hr_scheduler: str = ""
    hr_prompt: str = ""
    hr_negative_prompt: str = ""


class Img2Img(DrawingRequest):
    init_images: list[Encoded] = Field([], fail_fast=True, description="One picture.")
    resize_mode: int = Field(0, ge=0, le=3, description="0 and 3 stretch, 1 crops, 2 extends the edges.")
    mask: Encoded = ""
    mask_blur: float = Field(4, ge=0, le=256, validation_alias=AliasChoices("mask_blur", "mask_blur_x"))
    inpainting_mask_invert: bool = False
    inpainting_fill: int = Field(0, ge=0, le=3, description="0 nearby colours, 1 the original, 2 noise, 3 grey.")
    inpaint_full_res: bool = Field(True, description="Draw only the masked part, at width x height, and paste it back.")
    inpaint_full_res_padding: int = Field(0, ge=0, le=MAX_SIDE)
    outpaint: bool | None = Field(None, description="Extend the init image to width x height.")
    outpaint_anchor: str | None = Field(None, description="Where it stays: centre, left, right, top, bottom or X,Y.")
    initial_noise_multiplier: float = Field(1, description=_REFUSED)


class DrawingAnswer(BaseModel):
    images: list[str] = Field(description="PNG files in base64.")
    parameters: dict[str, Any]
    info: str = Field(description="A JSON object, as text, with the seeds and each picture's parameters.")


class Extras(ApiBody):
    resize_mode: int = Field(0, ge=0, le=1, description="0 enlarges by upscaling_resize, 1 to the width and height.")
    upscaling_resize: float = Field(2, ge=0.1, le=64)
    upscaling_resize_w: int = Field(512, ge=1, le=MAX_UPSCALED_SIDE)
    upscaling_resize_h: int = Field(512, ge=1, le=MAX_UPSCALED_SIDE)
    upscaling_crop: bool = Field(True, description="In mode 1, cut off what is beyond the width or the height.")
    upscaler_1: str = Field("None", description="A name from /sdapi/v1/upscalers.")
    upscaler_2: str = "None"
    extras_upscaler_2_visibility: Share = Field(0, description="The share of the second upscaler in the result.")
    gfpgan_visibility: float = Field(0, description=_REFUSED)
    codeformer_visibility: float = Field(0, description=_REFUSED)


class ExtrasSingle(Extras):
    image: Encoded = ""


class NamedFile(ApiBody):
    data: Encoded
    name: str = ""


class ExtrasBatch(Extras):
    imageList: list[NamedFile] = Field([], max_length=MAX_PICTURES, fail_fast=True)


class PngInfo(ApiBody):
    image: Encoded


class Rembg(ApiBody):
    input_image: Encoded
    model: str = Field("u2net", description='Any name means the server\'s detector. "None" changes nothing.')
    return_mask: bool = False


class Detect(ApiBody):
    controlnet_module: str = "none"
    controlnet_images: list[Encoded] = Field(
        [], max_length=16, fail_fast=True, validation_alias=AliasChoices("controlnet_input_images", "controlnet_images")
    )
    controlnet_processor_res: int = Field(512, le=4096)
    controlnet_threshold_a: float = -1
    controlnet_threshold_b: float = -1
