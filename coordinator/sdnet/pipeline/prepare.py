"""Reads and checks everything that sampling a picture needs. No worker is involved."""

from __future__ import annotations

import logging
from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path
from typing import Any

from sdnet.context import warn
from sdnet.families import Model, ModelError, Prompts, families
from sdnet.families.interface import AUTOENCODER, DENOISER, IMAGE_ENCODER, TEXT_ENCODER, UPSCALER, controlnet_module
from sdnet.files.errors import about_option
from sdnet.lookup.files import folder_of, is_network
from sdnet.lookup.prompt_files import embedding_name, pinned
from sdnet.lookup.pulls import is_pulled
from sdnet.options import EMBEDDING, LORA_TAG, UPSCALE_SIDES, Control, Options, PromptFile, values
from sdnet.pictures.frames import Frame
from sdnet.pictures.regions import Size
from sdnet.pipeline.inputs import Inputs
from sdnet.pipeline.joined_controlnets import has_controlnets_inside, with_controlnets_inside
from sdnet.pipeline.maps import BACKGROUND, detector_files
from sdnet.pipeline.model_cache import ModelCache
from sdnet.pipeline.passes import Pass, about_second_pass, first_recipe, lay_out
from sdnet.pipeline.patches import with_patches
from sdnet.pipeline.prompting import Prompting, Reading, with_cells_escaped
from sdnet.pipeline.reading import check_inputs, inputs_key, read_inputs
from sdnet.pipeline.sizes import TILE_STRENGTH, scaled, with_first_pass
from sdnet.pipeline.upscaling import LATENT_UPSCALERS, Upscaling, UpscalingPlanner
from sdnet.planning import Place, parse_place
from sdnet.planning.groups import check_method
from sdnet.runs import Phase, PhaseKind, Workload
from sdnet.sampling import NO_PRESET, Recipe, find_sampler
from sdnet_proto.errors import Flag
from sdnet_proto.reports import LoadOptions

log = logging.getLogger(__name__)

DEFAULT_STRENGTH = 0.75


@dataclass(frozen=True, eq=False)
class DiffusionSetup:
    """All that is settled about sampling a picture, apart from its seed. The pictures of a batch share one."""

    options: Options  # with every default filled in
    asked: Options  # as they were given
    model: Model  # equal model options give the same object while it stays cached
    workload: Workload
    prompts: Prompts  # all that the model parses, apart from the words
    texts: Mapping[Reading, Any]  # as the model parsed them
    recipe: Recipe  # of the first pass
    inputs: Inputs
    passes: tuple[Pass, ...]
    native_size: int  # the model's, as far as it was known
    between: Upscaling | None  # of the pixels that hires fix or the tiles redraw
    has_pixels: bool = True

    def without_pixels(self) -> DiffusionSetup:
        """It is enough to plan and count by. To be drawn, it must be prepared again from `asked`."""
        inputs = Inputs((Frame.exact(self.inputs.final_size),), None, tiles=self.inputs.tiles)
        return replace(self, options=self.asked, inputs=inputs, prompts=Prompts("", None), texts={}, has_pixels=False)

    def with_inputs(self, inputs: Inputs) -> DiffusionSetup:
        """For other pictures of the same sizes. The prompts are parsed again, as an encoder may see references."""
        prompts = self.prompts._replace(references=inputs.references)
        texts = {reading: _parsed(self.model, prompts, reading) for reading in self.texts}
        return replace(self, inputs=inputs, prompts=prompts, texts=texts)

    @property
    def steps(self) -> int:
        return sum(each.steps * each.tiles for each in self.passes)


def read_place(place: str, split: str) -> Place:
    asked = families() if "=" in place else ()  # to list the families imports them all
    further = [module for family in asked for module in family.modules]
    return parse_place(place, [*further, IMAGE_ENCODER, UPSCALER], split)


def load_options_of(options: Options) -> LoadOptions:
    return LoadOptions(
        options.compute_type, values.per_module(options.conv_direct), values.per_module(options.flash_attn)
    )


def modules_of(controlnets: int) -> tuple[str, ...]:
    """Those of a picture in any family."""
    return (TEXT_ENCODER, DENOISER, AUTOENCODER, *map(controlnet_module, range(controlnets)))


def prepare_diffusion(
    asked: Options, place: Place, models: ModelCache, like: DiffusionSetup | None = None
) -> DiffusionSetup:
    """The seeds must have been drawn. It shares the input pictures of `like`, if they are the same."""
    options = asked
    if options.strength is not None and options.init_img is None:
        log.debug("--strength has no effect without --init-img")

    base = models.model(options)
    options = with_cells_escaped(options, base)
    with about_option("prompt"):
        prompting = Prompting(options, base)
        loras = prompting.loras()
    recipe = first_recipe(options, base, loras)
    model = models.with_ip_adapters(models.with_loras(base, loras), options)
    options = _with_tiles_size(with_first_pass(options, model))
    if like and like.model is model and inputs_key(like.asked) == inputs_key(asked):
        inputs = like.inputs
    else:
        check_inputs(options)
        scale = UpscalingPlanner(options, models).scale if _enlarges_first(options) else 1
        inputs = read_inputs(options, model, models, scale)
    controlnets = tuple(_controlnet(unit, base, models) for unit in inputs.units)
    called = [PromptFile(LORA_TAG, name, str(path)) for name, path in prompting.tagged.items()]
    chosen = pinned(options, EMBEDDING)

    def load_embedding(path: Path) -> Any:
        names = [name for name, file in chosen.items() if file == path] or [embedding_name(path)]
        called.extend(PromptFile(EMBEDDING, name, str(path)) for name in names)
        return models.embedding(path, base)

    prompts = Prompts(
        "",
        None,
        options.clip_skip,
        options.embd_dir,
        load_embedding,
        references=inputs.references,
        image_prompts=inputs.image_prompts,
        image_strengths=tuple(use.strength for use in options.ip_adapters),
        further_folders=folder_of(options).folders("embedding"),
        chosen_embeddings=chosen,
        dialect=prompting.dialect,
        emphasis=options.emphasis,
        padded=options.pad_prompts,
    )
    parse = cache(partial(_parsed, model, prompts))

    options = _filled(_for_tiles(inputs.within(options), asked), recipe, model)
    options = replace(options, **_used_detectors(options, models))
    if options.flow_shift and not model.noise.fade:
        warn(Flag("flow_shift"), f" has no effect on {model.label}, which is not a flow model")
    passes = lay_out(options, model, recipe, prompting, parse, controlnets, inputs)
    passes = with_controlnets_inside(passes, options, place)
    options, passes = with_patches(options, passes, place, model.label, bool(inputs.tiles))
    prompting.warn_of_idle_negative()
    texts = {reading: parse(reading) for reading in prompting.readings}
    called += (each for each in options.prompt_files if each.path is None)
    options = replace(options, prompt_syntax=prompting.syntax, prompt_files=tuple(dict.fromkeys(called)))
    workload = _workload(options, model, texts, passes, inputs)
    check_method(workload, place.method(DENOISER, DENOISER))

    between = None
    if inputs.tiles or enlarges_pixels(options):
        small = _cropped(inputs.start.size, inputs.sizes[0]) if inputs.start and not options.hires else inputs.sizes[0]
        between = UpscalingPlanner(options, models).between(small, inputs.frames[-1].inner, options.hires_upscaler)
    size = model.defaults.size
    return DiffusionSetup(options, asked, model, workload, prompts, texts, recipe, inputs, passes, size, between)


def _parsed(model: Model, prompts: Prompts, reading: Reading) -> Any:
    return model.parse(prompts._replace(**reading._asdict()))


def _controlnet(unit: Control, model: Model, models: ModelCache) -> Hashable:
    net = models.controlnet(unit.model, model)
    return net if unit.type == "auto" else model.with_control_type(net, unit.type)


def wanted_detectors(options: Options) -> set[str]:
    """The kinds of map that are made before the picture is drawn. `options` must be settled."""
    kinds = {unit.detector for unit in options.controls if unit.detector != "canny"}  # `Inputs.hints` finds edges
    kinds.update(options.ref_preprocess)
    if options.remove_background == "mask":
        kinds.add(BACKGROUND)
    return kinds - {"none"}


def _used_detectors(options: Options, models: ModelCache) -> dict[str, Any]:
    """They are opened now, so that a missing one is refused before anything is drawn."""
    cutting_out = {BACKGROUND} if options.remove_background else set()
    return detector_files(wanted_detectors(options) | cutting_out, options, models)


def _enlarges_first(options: Options) -> bool:
    """Where tiles redraw the init image, the upscaler works before them, unless another is named for that."""
    return not options.hires and not (options.upscale_model and is_network(options.hires_upscaler))


def _with_tiles_size(options: Options) -> Options:
    """Where the upscaler works before the tiles, the size that it is to reach is theirs, unless they have their own."""
    has_own_size = options.width or options.height
    if options.tiled and _enlarges_first(options) and options.has_upscale_size and not has_own_size:
        sides = {side: getattr(options, name) for side, name in UPSCALE_SIDES.items()}
        return options.updated(sides | dict.fromkeys(UPSCALE_SIDES.values()))
    return options


def _for_tiles(options: Options, asked: Options) -> Options:
    if not options.tiled:
        return options
    if _enlarges_first(options):
        if options.upscale_scale and (asked.width or asked.height):
            warn(
                Flag("upscale_scale"),
                " has no effect on tiles whose size is given with ",
                Flag("width"),
                " or ",
                Flag("height"),
            )
        upscaler = options.upscale_model or options.hires_upscaler
        options = replace(
            options, hires_upscaler=str(upscaler), upscale_model=None, upscale_scale=None, upscale_repeats=1
        )
    if (options.hires_denoising_strength if options.hires else options.strength or 0) > 0.5 and not options.controls:
        flag = Flag("hires_denoising_strength" if options.hires else "strength")
        warn(
            "with ",
            flag,
            " above 0.5, each tile may draw the whole prompt",
            remedy="lower it, or add a tile ControlNet",
        )
    return replace(options, hires_upscaler="Lanczos") if options.hires_upscaler in LATENT_UPSCALERS else options


def _cropped(size: Size, shape: Size) -> Size:
    """The largest part of `size` with the proportions of `shape`."""
    return scaled(shape, min(size[0] / shape[0], size[1] / shape[1]))


def _filled(options: Options, recipe: Recipe, model: Model) -> Options:
    strength = None if options.init_img is None else options.strength
    if options.init_img is not None and strength is None:
        usual = TILE_STRENGTH if options.tiled and not options.hires else DEFAULT_STRENGTH
        replaces = options.outpaint or (options.remove_background == "mask" and not options.mask_invert)
        strength = 1.0 if replaces or (model.inpainting and options.has_mask) else usual
    if options.hires_sampling_method and not options.hires_scheduler:  # its name may end in a schedule's
        with about_second_pass("sampling_method"):
            named = find_sampler(options.hires_sampling_method)[1]
        options = replace(options, hires_scheduler=named.name if named else options.scheduler)
    return replace(
        options,
        preset=options.preset if recipe.preset == NO_PRESET else recipe.preset,  # a file may be renamed
        sampling_method=recipe.sampler.name,
        scheduler=recipe.schedule.name,
        steps=recipe.steps,
        cfg_scale=recipe.cfg_scale,
        eta=None if options.eta is None and recipe.eta == recipe.sampler.eta else recipe.eta,
        strength=strength,
    )


def _workload(
    options: Options, model: Model, texts: Mapping[Reading, Any], passes: Sequence[Pass], inputs: Inputs
) -> Workload:
    latent, tiled = model.latent, options.vae_tiling
    if inputs.tiles:  # the cluster is planned for the tiles, each of which is a picture to it
        passes = passes[-1:]
        encodes, decodes = [passes[0].size] * (1 + model.inpainting), [passes[0].size]
    else:
        encodes, decodes = _autoencoder_calls(options, model, [each.size for each in passes])
    encodes = [*dict.fromkeys(picture.size for picture in inputs.references), *encodes]
    if model.defaults.encodes_hints:
        encodes += [each.size for each in passes for _ in options.controls]
    if encodes and latent.encoder is None:
        raise ModelError(
            f"{model.label} has no VAE encoder, so it cannot start from a picture", field="vae", usage="add --vae FILE"
        )
    calls = Counter(run.phase for each in passes for prediction in each.predictions for run in prediction.runs)
    stale_calls = Counter(call.runs[0].phase for each in passes for call in each.predictions if call.is_stale)
    encoders = Counter(run for parsed in texts.values() for run in model.encoders(parsed))
    phases = (
        *(Phase(PhaseKind.TEXT, (run,), count) for run, count in encoders.items()),
        *(Phase(PhaseKind.ENCODE, (latent.encoding(*latent.cells(size), tiled),)) for size in encodes),
        *(phase._replace(calls=count, stale_calls=stale_calls[phase]) for phase, count in calls.items()),
        *(Phase(PhaseKind.DECODE, (latent.decoding(*latent.cells(size), tiled),)) for size in decodes),
    )
    placed = modules_of(0 if has_controlnets_inside(passes) else len(options.controls))
    modules = dict.fromkeys([*placed, *(run.module for each in calls for run in each.runs)])
    stepping = tuple(module for module in modules if module not in (TEXT_ENCODER, AUTOENCODER))
    modules |= dict.fromkeys(run.module for phase in phases for run in phase.runs)
    pulled = is_pulled(options.main_file)
    return Workload(
        model.label,
        tuple(modules),
        stepping,
        phases,
        passes[-1].tiles,
        avoids_streaming=pulled,
        may_round=options.compute_type == "auto",
    )


def starts_from_noise(options: Options, model: Model) -> bool:
    """An inpainting model sees the picture through its own input, so at full strength it needs none in the latent."""
    return options.init_img is None or (model.inpainting and options.strength == 1)


def reads_mask(options: Options, model: Model) -> bool:
    """Whether the denoiser or its ControlNets are given the mask, and the latent of what it keeps."""
    return model.inpainting or (model.defaults.encodes_hints and options.has_mask and bool(options.controls))


def enlarges_pixels(options: Options) -> bool:
    return options.hires and options.hires_upscaler not in LATENT_UPSCALERS


def _autoencoder_calls(options: Options, model: Model, sizes: list[Size]) -> tuple[list[Size], list[Size]]:
    """The sizes that a picture encodes, and those that it decodes."""
    encodes = [] if starts_from_noise(options, model) else [sizes[0]]
    if reads_mask(options, model):
        encodes += sizes
    if enlarges_pixels(options):
        return [*encodes, sizes[1]], sizes
    return encodes, sizes[-1:]
