"""A loaded Stable Diffusion model."""

from __future__ import annotations

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any

import numpy as np
from PIL.Image import Image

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
from sdnet.families.loras import LoraReport
from sdnet.families.naming import Guess, ParsedName
from sdnet.families.sd import controlnets, embeddings, graphs, ip_adapters, loras, presets, trials
from sdnet.families.sd.chunks import parse_prompt
from sdnet.families.sd.controlnet import ControlNet
from sdnet.families.sd.embeddings import Embedding, Inversions
from sdnet.families.sd.image_encoding import encode_pictures, image_runs
from sdnet.families.sd.ip_adapter import IpAdapter
from sdnet.families.sd.text_encoding import POSITIONS, ParsedPrompts, encode_prompts
from sdnet.families.sd.unet import UNet
from sdnet.families.sd.versions import BETAS, COLOURS, TUNED_SIGMAS, Version
from sdnet.files.errors import ModelError
from sdnet.files.sources import Name
from sdnet.networks import Clip, Taesd, Vae
from sdnet.pictures.preview import Previewer
from sdnet.runs import Arrays, Blueprint, Phase, Run, Runner, Stage
from sdnet.sampling import Diffusion, Preset
from sdnet.text.dialects import SDNET
from sdnet_proto.halves import widened

log = logging.getLogger(__name__)

SAMPLING = Preset("euler", None, 20, 7.0)
LCM_SAMPLING = Preset("lcm", "lcm", 4, 8.0)  # for a UNet that is told the guidance
V_SIZE = 768  # the SD 2 models that predict v were trained at this size


@dataclass(eq=False)
class Learnt:
    """What drawing has shown of a checkpoint. It holds for the checkpoint with any LoRAs too."""

    unet: UNet | None = None  # to try, where the files do not say what it predicts
    verdict: trials.Verdict | None = None
    previewer: Previewer | None = None

    @property
    def predicts_v(self) -> bool:
        return self.verdict is not None and self.verdict.found == "v"


@dataclass(frozen=True, eq=False)
class SdModel(Model):
    version: Version
    label: str
    text_encoders: tuple[Clip, ...]  # the UNet reads their outputs side by side
    unet: UNet
    vae: Vae | None  # None only where there is a TAESD
    taesd: Taesd | None = None  # stands in for the VAE in each direction that it has
    prediction: str = "epsilon"  # epsilon, v, or unknown: an SD 2 file that does not say
    zero_snr: bool = False  # trained with no signal left at the last timestep
    betas: tuple[float, float] = BETAS
    native_size: int = 512  # the side of the pictures it was trained on, as far as its files say
    loras: tuple[LoraReport, ...] = ()
    bundled: tuple[Embedding, ...] = ()  # the textual inversions that its LoRAs brought along
    ip_adapter: IpAdapter | None = None
    unexplained: tuple[str, ...] = ()  # tensors in its files that sdnet neither uses nor knows to be needless
    learnt: Learnt = field(default_factory=Learnt)

    @cached_property
    def latent(self) -> LatentSpace:
        taesd, vae, channels = self.taesd, self.vae, self.unet.config.out_channels
        decoder = taesd if taesd and taesd.config.decoder_blocks else vae
        encoder: Vae | Taesd | None = vae if vae and "encoder.conv_in.weight" in vae.weights else None
        encoder = taesd if taesd and taesd.config.encoder_blocks else encoder
        assert decoder is not None
        if self.learnt.previewer is None:
            self.learnt.previewer = Previewer(channels, COLOURS[self.version] if channels == 4 else None)
        return LatentSpace(
            channels,
            decoder.config.downscale,
            Blueprint(graphs.decoder_graph, (decoder,)),
            Blueprint(graphs.encoder_graph, (encoder,)) if encoder else None,
            self.learnt.previewer,
        )

    @property
    def noise(self) -> Diffusion:
        return self._processes["v" if self.learnt.predicts_v else self.prediction]

    @cached_property
    def _processes(self) -> dict[str, Diffusion]:
        v, epsilon = (
            Diffusion(self.betas, self.zero_snr, each, TUNED_SIGMAS[self.version]) for each in ("v", "epsilon")
        )
        return {"v": v, "epsilon": epsilon, "unknown": epsilon}

    @property
    def defaults(self) -> Defaults:
        size = V_SIZE if self.prediction == "unknown" and self.learnt.predicts_v else self.native_size
        usual = Defaults(size, SAMPLING, prompt_syntax=SDNET)
        if self.unet.config.guidance_width:
            return usual._replace(sampling=LCM_SAMPLING, presets={"lcm": LCM_SAMPLING}, embeds_guidance=True)
        return usual

    @property
    def inpainting(self) -> bool:
        return self.unet.config.in_channels == 2 * self.unet.config.out_channels + 1

    def parse(self, prompts: Prompts) -> ParsedPrompts:
        for encoder in self.text_encoders:
            encoder.config.layers_to_run(prompts.clip_skip)  # refuses too large a skip
        folders = [prompts.embedding_folder] if prompts.embedding_folder else prompts.further_folders
        load = prompts.load_embedding or self.load_embedding
        inversions = Inversions(folders, load, self.bundled, prompts.chosen_embeddings)
        read = partial(parse_prompt, inversions=inversions, dialect=prompts.dialect, emphasis=prompts.emphasis)
        prompt, negative = read(prompts.prompt), None if prompts.negative is None else read(prompts.negative)
        pictures = tuple(map(self.fit_image_prompt, prompts.image_prompt))
        parsed = ParsedPrompts(prompt, negative, prompts.clip_skip, pictures, prompts.image_strength, prompts.padded)
        if not parsed.padded and parsed.lengths != [len(each.chunks) for each in parsed.prompts]:
            log.warning("the shorter prompt is padded after all, since no common length of the two is short enough")
        return parsed

    def encoders(self, text: ParsedPrompts) -> list[Run]:
        runs = [
            Run(TEXT_ENCODER, Blueprint(graphs.text_graph, (net, len(text.encoded_chunks), text.clip_skip)))
            for net in self.text_encoders
        ]
        return runs + (image_runs(self._adapter, len(text.pictures), text.batch > 1) if text.pictures else [])

    def encode(self, text: ParsedPrompts, run: Runner) -> Arrays:
        def run_encoder(index: int, tokens: np.ndarray) -> Arrays:
            outputs = run(Phase(Stage.TEXT, (self.encoders(text)[index],)), {"tokens": tokens[:, :, None]})
            return {name: widened(values[:, :, 0]) for name, values in outputs.items()}

        encoded = dict(encode_prompts(text, self.text_encoders, run_encoder))
        if text.pictures:
            encoded["image"] = encode_pictures(self._adapter, text.pictures, text.batch > 1, run)
            encoded["image_strength"] = np.full((1, 1, 1, 1), text.image_strength, np.float32)
        return encoded

    def condition(self, encoded: Arrays, canvas: Canvas) -> Arrays:
        inputs = {"text": encoded["text"][:, :, None], **{f"hint{i}": hint for i, hint in enumerate(canvas.hints)}}
        if "pooled" in encoded:
            inputs["added"] = self.unet.added_input(encoded["pooled"], canvas.height, canvas.width)
        inputs |= {name: encoded[name] for name in ("image", "image_strength") if name in encoded}
        if canvas.inpaint is not None:
            inputs["inpaint"] = canvas.inpaint
        return inputs

    def step(self, text: ParsedPrompts, rows: int, columns: int, controlnets: Mapping[int, ControlNet]) -> list[Run]:
        sizes = (rows, columns, text.batch, text.chunks * POSITIONS)
        feeding = [
            Run(controlnet_module(index), Blueprint(graphs.controlnet_graph, (net, index, *sizes)), feeds=DENOISER)
            for index, net in controlnets.items()
        ]
        image = (self._adapter, len(text.pictures)) if text.pictures else ()
        return [Run(DENOISER, Blueprint(graphs.unet_graph, (self.unet, *sizes, bool(feeding), *image))), *feeding]

    def step_inputs(self, x: Any, moment: Moment) -> dict[str, Any]:
        sigma, strengths = moment.sigma, moment.strengths
        inputs = {"latent": self.noise.model_input(x, sigma), "time": self.unet.time_input(self.noise.timestep(sigma))}
        if self.unet.config.guidance_width:
            inputs["guidance"] = self.unet.guidance_input(moment.cfg_scale)
        return inputs | {f"strength{i}": np.full((1, 1, 1, 1), each, np.float32) for i, each in strengths.items()}

    def calibrate(self, run: Runner) -> str | None:
        """Tries the UNet without LoRAs, so that the verdict does not depend on which picture came first."""
        unet, verdict = self.learnt.unet, self.learnt.verdict
        if unet is None or verdict is None:
            return None
        text = None
        if verdict.found is None:
            if self.prediction == "unknown":
                verdict.keep(trials.sd2_prediction(unet, run))
            else:
                verdict.keep(trials.unmarked_prediction(unet, self._processes["epsilon"], run))
            text = f"{self.label} predicts {self.noise.prediction}, by one UNet run; --prediction overrides it"
        if verdict.found == "v" and self.prediction == "epsilon":
            log.info(
                "%s does not say so, but a trial run shows that it predicts v; --prediction eps overrides this",
                self.label,
            )
        self.learnt.unet = None
        return text

    def guess_preset(self, own: Sequence[ParsedName], loras: Sequence[ParsedName]) -> Guess | None:
        return None if self.unet.config.guidance_width else presets.guess_preset(own, loras)

    def with_loras(self, given: Sequence[LoraUse], /) -> SdModel:
        return loras.with_loras(self, given)

    def with_ip_adapter(self, adapter: Name, encoder: Name | None = None) -> SdModel:
        return replace(self, ip_adapter=ip_adapters.load_ip_adapter(adapter, encoder, self))

    def fit_image_prompt(self, picture: Image) -> Image:
        return self._adapter.encoder.fit(picture)

    @property
    def _adapter(self) -> IpAdapter:
        if self.ip_adapter is None:
            raise ModelError("--ip-adapter-image needs --ip-adapter FILE")
        return self.ip_adapter

    def load_controlnet(self, name: Name) -> ControlNet:
        return controlnets.load_controlnet(name, self)

    def load_embedding(self, path: Name) -> Embedding:
        return embeddings.load_embedding(path, self)
