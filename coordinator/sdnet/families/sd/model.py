"""A loaded Stable Diffusion model, and the presets that the names of its few-step variants suggest."""

from __future__ import annotations

import logging
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any

import numpy as np
from PIL.Image import Image

from sdnet.context import warn
from sdnet.families.controlnets import strength_inputs
from sdnet.families.interface import (
    DENOISER,
    TEXT_ENCODER,
    Canvas,
    Defaults,
    LatentSpace,
    LoraUse,
    Model,
    Moment,
    Prompts,
    controlnet_module,
)
from sdnet.families.loras import LoraReport, open_loras
from sdnet.families.naming import Guess, ParsedName
from sdnet.families.sd import graphs, trials
from sdnet.families.sd.controlnet import ControlNet, controlnet_graph, load_controlnet
from sdnet.families.sd.embeddings import Embedding, InversionIndex, bundled_embeddings, load_embedding
from sdnet.families.sd.faceid_lora import missing_loras
from sdnet.families.sd.image_tokens import image_runs, image_tokens
from sdnet.families.sd.ip_adapter import IpAdapter, load_ip_adapters
from sdnet.families.sd.loras import apply_lora
from sdnet.families.sd.prompts import MAX_CHUNKS, POSITIONS, ParsedPrompts, PromptBatch, encode_prompts, parse_prompt
from sdnet.families.sd.unet import UNet
from sdnet.families.sd.versions import BETAS, COLOURS, FACE_SIDES, TUNED_SIGMAS, SdNetworks
from sdnet.files.errors import ModelError, about_option
from sdnet.files.sources import Name
from sdnet.networks import Taesd, Vae
from sdnet.pictures.preview import Previewer
from sdnet.runs import Arrays, Blueprint, Phase, PhaseKind, Run, Runner
from sdnet.sampling import PRESETS, Diffusion, Preset
from sdnet.text.dialects import SDNET
from sdnet_proto.halves import widened

log = logging.getLogger(__name__)

SAMPLING = Preset("euler", None, 20, 7.0)
LCM_SAMPLING = Preset("lcm", "lcm", 4, 8.0)  # for a UNet that is told the guidance
V_SIZE = 768  # the SD 2 models that predict v were trained at this size
MOST_BATCHED = 8  # beyond this, a larger batch saves little time and still takes more memory

FINE_TUNE_STEPS = 6  # their makers recommend 4 to 8
_METHOD_TITLES = {
    "turbo": "Turbo",
    "lightning": "Lightning",
    "hyper": "Hyper-SD",
    "lcm": "LCM",
    "dmd": "DMD2",
    "tcd": "TCD",
}


@dataclass(eq=False)
class Calibration:
    """What was learnt about a checkpoint by running it. Its copies with LoRAs share the same object."""

    unet: UNet | None = None  # the UNet to try, if the files do not say what it predicts
    trial: trials.TrialResult | None = None
    previewer: Previewer | None = None

    @property
    def predicts_v(self) -> bool:
        return self.trial is not None and self.trial.found == "v"


@dataclass(frozen=True, eq=False)
class SdModel(SdNetworks, Model):
    vae: Vae | None  # None only where there is a TAESD
    taesd: Taesd | None = None  # it replaces the VAE's decoder, its encoder or both
    prediction: str = "epsilon"  # epsilon, v, or unknown: an SD 2 file that does not say
    zero_snr: bool = False  # trained with no signal left at the last timestep
    betas: tuple[float, float] = BETAS
    native_size: int = 512  # the side of the pictures it was trained on, as far as its files say
    loras: tuple[LoraReport, ...] = ()
    bundled: tuple[Embedding, ...] = ()  # the textual inversions that came with its LoRAs
    ip_adapters: tuple[IpAdapter, ...] = ()
    unexplained: tuple[str, ...] = ()  # the tensors in its files that are unused for no known reason
    calibration: Calibration = field(default_factory=Calibration)

    @cached_property
    def latent(self) -> LatentSpace:
        taesd = self.taesd
        vae = self.vae
        channels = self.unet.config.out_channels
        decoder = taesd if taesd and taesd.config.decoder_blocks else vae
        encoder: Vae | Taesd | None = vae if vae and "encoder.conv_in.weight" in vae.weights else None
        encoder = taesd if taesd and taesd.config.encoder_blocks else encoder
        assert decoder is not None
        if self.calibration.previewer is None:
            self.calibration.previewer = Previewer(channels, COLOURS[self.version] if channels == 4 else None)
        return LatentSpace(
            channels,
            decoder.config.downscale,
            Blueprint(graphs.decoder_graph, (decoder,)),
            Blueprint(graphs.encoder_graph, (encoder,)) if encoder else None,
            self.calibration.previewer,
        )

    @property
    def noise(self) -> Diffusion:
        return self._processes["v" if self.calibration.predicts_v else self.prediction]

    @cached_property
    def _processes(self) -> dict[str, Diffusion]:
        v, epsilon = (
            Diffusion(self.betas, self.zero_snr, each, TUNED_SIGMAS[self.version]) for each in ("v", "epsilon")
        )
        return {"v": v, "epsilon": epsilon, "unknown": epsilon}

    @property
    def defaults(self) -> Defaults:
        size = V_SIZE if self.prediction == "unknown" and self.calibration.predicts_v else self.native_size
        usual = Defaults(size, SAMPLING, prompt_syntax=SDNET)
        if self.unet.config.guidance_width:
            return usual._replace(sampling=LCM_SAMPLING, presets={"lcm": LCM_SAMPLING}, embeds_guidance=True)
        return usual

    def parse(self, prompts: Prompts) -> ParsedPrompts:
        for encoder in self.text_encoders:
            encoder.config.layers_to_run(prompts.clip_skip)  # refuses too large a skip
        folders = [prompts.embedding_folder] if prompts.embedding_folder else prompts.further_folders
        load = prompts.load_embedding or self.load_embedding
        inversions = InversionIndex(folders, load, self.bundled, prompts.chosen_embeddings)
        read = partial(parse_prompt, inversions=inversions, dialect=prompts.dialect, emphasis=prompts.emphasis)
        with about_option("prompt"):
            prompt = read(prompts.prompt)
        with about_option("negative_prompt"):
            negative = None if prompts.negative is None else read(prompts.negative)
        images = (prompts.image_prompts, prompts.image_strengths)
        parsed = ParsedPrompts(prompt, negative, prompts.clip_skip, *images, prompts.padded)
        if not parsed.padded and parsed.lengths != [len(each.chunks) for each in parsed.prompts]:
            warn(
                "the shorter prompt is padded after all, since no common length of the two is short enough",
                field="pad_prompts",
            )
        return parsed

    def encoders(self, text: ParsedPrompts) -> list[Run]:
        runs = [
            Run(TEXT_ENCODER, Blueprint(graphs.text_graph, (net, len(text.encoded_chunks), text.clip_skip)))
            for net in self.text_encoders
        ]
        return runs + image_runs(self.ip_adapters, text.image_prompts, text.batch > 1)

    def encode(self, text: ParsedPrompts, run: Runner) -> Arrays:
        def run_encoder(index: int, tokens: np.ndarray) -> Arrays:
            outputs = run(Phase(PhaseKind.TEXT, (self.encoders(text)[index],)), {"tokens": tokens[:, :, None]})
            return {name: widened(values[:, :, 0]) for name, values in outputs.items()}

        strengths = {
            f"image_strength{index}": np.full((1, 1, 1, 1), strength, np.float32)
            for index, strength in enumerate(text.image_strengths)
        }
        return {**encode_prompts(text, self.text_encoders, run_encoder), **strengths}

    def encode_image_prompts(self, text: ParsedPrompts, run: Runner) -> Arrays:
        tokens = image_tokens(self.ip_adapters, text.image_prompts, text.batch > 1, run)
        return {f"image{index}": each for index, each in enumerate(tokens)}

    def condition(self, encoded: Arrays, canvas: Canvas) -> Arrays:
        inputs = {"text": encoded["text"][:, :, None], **{f"hint{i}": hint for i, hint in enumerate(canvas.hints)}}
        if "pooled" in encoded:
            inputs["added"] = self.unet.added_input(encoded["pooled"], canvas.height, canvas.width)
        inputs |= {name: encoded[name] for name in encoded if name.startswith("image")}
        if canvas.inpaint is not None:
            inputs["inpaint"] = canvas.inpaint
        return inputs

    def batched(self, texts: Sequence[ParsedPrompts]) -> PromptBatch | None:
        batch = sum(text.batch for text in texts)
        chunks = math.lcm(*(text.chunks for text in texts))
        fits = batch <= MOST_BATCHED and chunks <= MAX_CHUNKS
        return PromptBatch(batch, chunks, texts[0].image_prompts) if fits else None

    def batched_inputs(self, conditionings: Sequence[Arrays]) -> Arrays:
        """The texts are repeated to a common length, which does not change attention."""
        inputs = dict(conditionings[0])
        texts = [each["text"] for each in conditionings]
        tokens = math.lcm(*(text.shape[1] for text in texts))
        inputs["text"] = np.concatenate([np.tile(text, (1, tokens // text.shape[1], 1, 1)) for text in texts])
        for name in inputs.keys() & {"added", *(f"image{index}" for index in range(len(self.ip_adapters)))}:
            inputs[name] = np.concatenate([each[name] for each in conditionings])
        return inputs

    def step(
        self, text: ParsedPrompts | PromptBatch, rows: int, columns: int, controlnets: Mapping[int, ControlNet]
    ) -> list[Run]:
        sizes = (rows, columns, text.batch, text.chunks * POSITIONS)
        feeding = [
            Run(controlnet_module(index), Blueprint(controlnet_graph, (net, index, *sizes)), feeds=DENOISER)
            for index, net in controlnets.items()
        ]
        adapters = tuple((self.ip_adapters[i], len(each.pictures)) for i, each in enumerate(text.image_prompts))
        return [Run(DENOISER, Blueprint(graphs.unet_graph, (self.unet, *sizes, bool(feeding), adapters))), *feeding]

    def step_inputs(self, x: Any, moment: Moment) -> dict[str, Any]:
        sigma = moment.sigma
        inputs = {"latent": self.noise.model_input(x, sigma), "time": self.unet.time_input(self.noise.timestep(sigma))}
        if self.unet.config.guidance_width:
            inputs["guidance"] = self.unet.guidance_input(moment.cfg_scale)
        return inputs | strength_inputs(moment)

    def calibrate(self, run: Runner) -> str | None:
        """The trial runs without LoRAs, so that its result does not depend on which picture came first."""
        unet, trial = self.calibration.unet, self.calibration.trial
        if unet is None or trial is None:
            return None
        text = None
        if trial.found is None:
            if self.prediction == "unknown":
                trial.keep(trials.sd2_prediction(unet, run))
            else:
                trial.keep(trials.unmarked_prediction(unet, self._processes["epsilon"], run))
            text = f"{self.label} predicts {self.noise.prediction}, by one UNet run; --prediction overrides it"
        if trial.found == "v" and self.prediction == "epsilon":
            log.info(
                "%s does not say so, but a trial run shows that it predicts v; --prediction eps overrides this",
                self.label,
            )
        self.calibration.unet = None
        return text

    def guess_preset(self, own: Sequence[ParsedName], loras: Sequence[ParsedName]) -> Guess | None:
        return None if self.unet.config.guidance_width else guess_few_step_preset(own, loras)

    @about_option("lora")
    def with_loras(self, loras: Sequence[LoraUse]) -> SdModel:
        """Return a new model with the LoRAs applied in order. Its `loras` lists the layers that did not apply."""
        model = self
        for source, use in open_loras(loras):
            model, report = apply_lora(model, source, use)
            bundled = [] if use.layers_only else bundled_embeddings(source, model)
            model = replace(model, loras=(*model.loras, report), bundled=(*model.bundled, *bundled))
        return model

    @about_option("ip_adapter")
    def with_ip_adapters(self, adapters: Sequence[Name], encoders: Sequence[Name] = ()) -> SdModel:
        """It must come after `with_loras`, so that FaceID's LoRA is not applied a second time."""
        model = replace(self, ip_adapters=load_ip_adapters(adapters, encoders, self))
        for lora in missing_loras([each.lora for each in model.ip_adapters if each.lora], self.loras):
            model, _ = apply_lora(model, lora, LoraUse(lora.shown, 1, layers_only=True))
        return model

    def face_side(self, adapter: int) -> int:
        return FACE_SIDES[self.version] if self.ip_adapters[adapter].projector.config.identity else 0

    def fit_image_prompt(self, adapter: int, picture: Image) -> Image:
        encoder = self.ip_adapters[adapter].encoder
        return encoder.fit(picture) if encoder else picture

    @about_option("control_net")
    def load_controlnet(self, name: Name) -> ControlNet:
        return load_controlnet(name, self, self.latent.downscale)

    def control_types(self, net: Any) -> tuple[str, ...]:
        return net.types

    def with_control_type(self, net: Any, kind: str) -> ControlNet:
        return net.with_type(kind)

    def load_embedding(self, path: Name) -> Embedding:
        return load_embedding(path, self)


def guess_few_step_preset(own: Sequence[ParsedName], loras: Sequence[ParsedName]) -> Guess | None:
    """The name of a LoRA that distils the model decides before the model's `own` names do."""
    for name in loras:
        if (method := name.lora_method()) in _METHOD_TITLES:
            return _published_preset(name, method, is_lora=True)
    for name in own:
        if method := name.checkpoint_method():
            return _published_preset(name, method, is_lora=False) if name.is_plain else _fine_tune_preset(name, method)
    return None


def _published_preset(name: ParsedName, method: str, is_lora: bool) -> Guess:
    """Return the settings that the method's own makers recommend."""
    preset = method
    steps = name.steps
    if not is_lora and steps == 1 and method in ("lightning", "hyper", "dmd"):
        raise ModelError(
            f"{name.text} is named like the one-step {_METHOD_TITLES[method]} checkpoint, which needs a way of "
            "sampling that sdnet lacks",
            field="model",
            remedy="use one for 2 steps or more, or choose the preset none if the name misleads",
            usage="use one for 2 steps or more, or add --preset none if the name misleads",
        )
    if method == "hyper":
        preset = f"hyper-sd-{steps}-cfg" if name.says("cfg") else f"hyper-sd-{steps}"
        if preset not in PRESETS:
            preset = "hyper-sd-8-cfg" if name.says("cfg") else "hyper-sd-4"
    elif method == "turbo" and is_lora:  # it was extracted from the checkpoint, and is too weak for a single step
        steps = steps or 4
    kind = "LoRA" if is_lora else "checkpoint"
    return name.guess(preset, f"a few-step {kind} ({_METHOD_TITLES[method]})", steps)


def _fine_tune_preset(name: ParsedName, method: str) -> Guess:
    """A fine-tune mixes a distilled model with an ordinary one, so it takes more steps than the original."""
    preset = method if method in ("lcm", "dmd", "tcd") else "few-step"
    return name.guess(preset, f"a few-step fine-tune ({_METHOD_TITLES[method]})", name.steps or FINE_TUNE_STEPS)
