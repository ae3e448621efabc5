"""Reads the input pictures, checks that they go together, and chooses how they are fitted."""

from __future__ import annotations

from dataclasses import replace

from PIL import Image as Pillow
from PIL import ImageChops
from PIL.Image import Image

from sdnet import pictures
from sdnet.context import warn
from sdnet.families import Model
from sdnet.files.errors import about_option
from sdnet.options import ADETAILER, PRESET_OPTIONS, FieldKind, OptionError, Options, PictureSource, field_names
from sdnet.pictures import Raster
from sdnet.pictures.frames import Frame
from sdnet.pictures.masks import fill_masked
from sdnet.pictures.outpainting import Extension
from sdnet.pictures.raster import resize_values
from sdnet.pictures.writing import file_bytes
from sdnet.pipeline import sizes
from sdnet.pipeline.controls import read_control
from sdnet.pipeline.image_prompts import read_image_prompts
from sdnet.pipeline.inputs import Inputs, cropped_inputs, inpainting_inputs, outpainting_inputs, tiled_inputs
from sdnet.pipeline.model_cache import ModelCache
from sdnet_proto.errors import Flag

MAX_ASPECT = 32  # of a reference
# A grid that varies only these reads its input pictures once. Any other option might change how they are read.
_WITHOUT_BEARING = {
    *field_names(kind=FieldKind.PROMPT),
    *PRESET_OPTIONS,
    *("seed", "subseed", "subseed_strength", "strength", "ip_adapter_strength", "hires_denoising_strength", "controls"),
}


def inputs_key(options: Options) -> tuple[object, ...]:
    """Equal for options that one model reads the same inputs for."""
    values = (value for name, value in vars(options).items() if name not in _WITHOUT_BEARING)
    return *values, *((unit.model, unit.image, unit.detector, unit.type) for unit in options.controls)


def read_inputs(options: Options, model: Model, models: ModelCache, scale: float) -> Inputs:
    """Tiles with no size given enlarge the init image by `scale`."""
    keeps = (
        options.has_mask and not options.outpaint and bool(options.only_masked or not (options.width or options.height))
    )
    with about_option("init_img"):
        start, original, file = _read_start(options, keeps)
    with about_option("control_image"):
        controls = [read_control(unit, options, model, models, start) for unit in options.controls]
    maps = [each.picture for each in controls]
    with about_option("ref_image"):
        given = _read_references(options, model)
        references = model.fit_references(given) if given else None
    prompted = read_image_prompts(options, model, models)
    with about_option("mask"):
        mask = _read_mask(options, start)

    if start and options.outpaint:
        inputs = outpainting_inputs(options, model, start, mask, maps)
        original = original and _extended_raster(original, inputs.extension)
    elif start and mask and keeps:
        inputs = inpainting_inputs(options, model, start, mask, maps)
    else:
        if references and start is None:
            size = sizes.referenced_size(options, given, references, model)
        else:
            size = sizes.first_size(options, start or next(filter(None, maps), None), model, scale)
        both = (size, sizes.hires_size(options, size, model)) if options.hires else (size,)
        if sizes.is_tiled(options, both, model):
            inputs = tiled_inputs(options, model, both, start, maps)
        else:
            inputs = cropped_inputs(model, both, start, mask, maps)
    if inputs.start and inputs.mask:
        inputs = replace(inputs, start=fill_masked(inputs.start, inputs.mask, options.mask_fill))
    fitted = references.pictures if references else ()
    if (lined_up := _lined_up(given, inputs.frames[0], model)) != given:
        fitted = model.fit_references(lined_up).pictures
    settled = {**(inputs.settled or {}), "ref_image": fitted, **prompted.settled}
    settled["ref_preprocess"] = _ref_preprocessors(options)
    if options.mask is None:
        settled["mask"] = None
    elif options.mask_invert:
        settled["mask"] = ImageChops.invert(settled["mask"])
    if original and file and inputs.final_size == original.size:
        inputs = replace(inputs, original=original)
        settled["init_img"] = file_bytes(file)
    units = tuple(each.unit for each in controls)
    return replace(inputs, references=fitted, image_prompts=prompted.prompts, settled=settled, units=units)


def _lined_up(references: list[Image], frame: Frame, model: Model) -> list[Image]:
    """A reference of the result's size gets the same spare pixels. The model would crop it, and so shift an edit."""
    if not any(side % model.defaults.multiple for side in frame.size):
        return references
    return [frame.padded(each) if each.size == frame.size else each for each in references]


def _read_mask(options: Options, start: Image | None) -> Image | None:
    if start and options.remove_background == "mask":
        return Pillow.new("L", start.size, 255)  # until the stage that runs the detector
    if options.mask is None:  # without one, a photo may be repaired anywhere
        return Pillow.new("L", start.size, 255) if start and options.mode == ADETAILER else None
    mask = pictures.read_mask(options.mask, picture=start)
    if options.mask_invert and mask.getextrema()[0] == 255:
        raise OptionError("the mask is white all over, so ", Flag("mask_invert"), " leaves nothing to repaint")
    return ImageChops.invert(mask) if options.mask_invert else mask


def _ref_preprocessors(options: Options) -> tuple[str, ...]:
    """One for each reference picture, or none at all if no map is made."""
    kinds, count = options.ref_preprocess, len(options.ref_image)
    if set(kinds) <= {"none"}:
        return ()
    if not count:
        warn(Flag("preprocess"), " has no effect without a ", Flag("control_net"), " or a ", Flag("ref_image"))
        return ()
    if len(kinds) not in (1, count):
        cause = (f"there are {count} of ", Flag("ref_image"), f" but {len(kinds)} of ", Flag("preprocess"))
        raise OptionError(*cause, field="ref_preprocess", remedy="give one for each, with none for a plain picture")
    return kinds * (count // len(kinds))


def _read_start(options: Options, keeps: bool) -> tuple[Image | None, Raster | None, PictureSource | None]:
    """The init image in 8-bit sRGB. If a repair would lose something by that, also the original and its file."""
    source, what = options.init_img, "init image"
    if source is None:
        return None, None, None
    if not options.has_mask:
        return pictures.read_picture(source, what), None, None
    if not isinstance(source, bytes | Image):  # read once, since it may be a pipe
        what, source = f"{what} {source}", file_bytes(source, what)
    raster = pictures.read_raster(source, what)
    start = raster.in_srgb()
    if raster.has_alpha and not keeps:
        return pictures.flattened(start), None, None
    holds_more = raster.is_deep or (raster.profile and raster.mode.startswith("RGB"))
    return (start, raster, source) if holds_more else (start, None, None)


def check_inputs(options: Options) -> None:
    """Refuse the options that do not go together, before any picture is read."""
    sources = {"mask": options.mask is not None, "outpaint": options.outpaint}
    sources["remove_background"] = options.remove_background == "mask"
    masks = [Flag(name) for name, is_given in sources.items() if is_given]
    if len(masks) > 1 and options.mask is not None:
        raise OptionError(masks[0], " and ", masks[1], " both say what to repaint", remedy="do one after the other")
    if masks and options.init_img is None:
        raise OptionError(masks[0], " needs the picture to repaint", usage="give it as --init-img FILE")
    if masks and options.hires:
        raise OptionError(
            *(Flag("hires"), " would repaint what ", masks[0], " keeps"),
            remedy="switch one of them off",
            usage="inpaint at the size you want, with -W and -H",
        )
    if masks and options.tiled:
        cause = (Flag("tiled"), " would repaint what ", masks[0], " keeps")
        raise OptionError(*cause, remedy="a large picture needs only the mask")
    if options.outpaint and not (options.width or options.height):
        raise OptionError(Flag("outpaint"), " needs the new ", Flag("width"), " or ", Flag("height"))
    if options.mask_invert and not (sources["mask"] or sources["remove_background"]):
        raise OptionError(Flag("mask_invert"), " needs a ", Flag("mask"))
    if options.tiled and options.ref_image:
        cause = (Flag("tiled"), " cannot be combined with ", Flag("ref_image"), ", since every tile would draw it")
        raise OptionError(*cause)
    if options.only_masked and not options.has_mask:
        raise OptionError(Flag("only_masked"), " needs a ", Flag("mask"))


def _extended_raster(original: Raster, extension: Extension | None) -> Raster:
    assert extension is not None
    return replace(original, values=extension.padded(resize_values(original.values, extension.picture.size)))


def _read_references(options: Options, model: Model) -> list[Image]:
    found = [pictures.read_picture(each, "reference picture", alpha=model.latent.alpha) for each in options.ref_image]
    for number, picture in enumerate(found, 1):
        if min(picture.size) < model.defaults.multiple or max(picture.size) > MAX_ASPECT * min(picture.size):
            raise OptionError(
                f"reference picture {number} is {picture.width}x{picture.height}; a side must have "
                f"{model.defaults.multiple} pixels, and be at most {MAX_ASPECT} times the other",
                field="ref_image",
            )
    return found
