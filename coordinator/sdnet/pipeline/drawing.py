"""Draws the pictures of one batch on a session."""

from __future__ import annotations

import time
from collections.abc import Iterator
from functools import cached_property, partial
from typing import Any, cast
from weakref import WeakKeyDictionary

import numpy as np
from PIL import Image

from sdnet import pictures, sampling, text
from sdnet.cluster import Call, Conditioning, Deferred, Lookahead, Session, Upcoming
from sdnet.models import Family, Model
from sdnet.pipeline.events import Cancellation, Events, Step
from sdnet.pipeline.prepare import Prepared, Stage, enlarges_pixels, starts_from_noise
from sdnet.sampling import Noise, scale_input, to_denoised
from sdnet_proto.errors import SdnetError

_LATENT_UPSCALERS = {"Latent": "bilinear"} | {
    f"Latent ({name})": name for name in ("nearest", "nearest-exact", "bicubic")
}
# By autoencoder, made at the first preview, and learning from each picture after it.
_previewers: WeakKeyDictionary[Any, pictures.Previewer] = WeakKeyDictionary()


class Drawing:
    """The text, the starting picture and the hints are worked out once, and serve the whole batch."""

    def __init__(
        self, prepared: Prepared, session: Session, events: Events, cancellation: Cancellation, prediction: str
    ) -> None:
        self._prepared, self._session, self._events, self._cancellation = prepared, session, events, cancellation
        self._options, self._model, self._prediction = prepared.options, prepared.workload.model, prediction
        self._conditionings: dict[int, Conditioning] = {}
        self.step_seconds: list[float] = []
        self.decode_seconds = 0.0

    def draw(self, index: int) -> Image.Image:
        """The picture at `index` in the batch. It is the one that its seed gives alone."""
        prepared, done = self._prepared, 0
        self._conditioning(0)  # the text comes first, as the cluster expects when it loads ahead
        latent = self._start
        self._events.sampling(index, self._options.batch_count, prepared.steps)
        for number, stage in enumerate(prepared.stages):
            if number:
                assert latent is not None
                latent = self._enlarge(latent, stage)
            for x, denoised, seconds in self._sample(number, latent, self._options.seed + index):
                latent, done = x, done + 1
                self.step_seconds.append(seconds)
                preview = partial(_preview, self._model, denoised)
                self._events.step(Step(index, self._options.batch_count, done, prepared.steps, seconds, preview))
                self._cancellation.check()
        assert latent is not None
        picture, start, mask = self._decode(latent), prepared.inputs.start, prepared.inputs.mask
        if start is None or mask is None:
            return picture
        # The VAE alters every pixel a little, so what the mask keeps is taken from the original.
        return Image.composite(picture, start, pictures.blur_mask(mask, self._options.mask_blur))

    def _sample(
        self, number: int, latent: np.ndarray | None, seed: int
    ) -> Iterator[tuple[np.ndarray, np.ndarray, float]]:
        stage, recipe, levels = self._prepared.stages[number], self._prepared.recipe, self._prepared.levels
        if not stage.steps:
            return
        conditioning, prediction, repainted = self._conditioning(number), self._prediction, self._repainted_cells
        lookahead, asking = Lookahead(len(conditioning.text)), 0

        def denoise(x: Any, sigma: float) -> Any:
            """Takes and gives Deferred arrays, on which the samplers compute as on numpy's."""
            rows: Any = lookahead.ask(
                cast(Deferred, scale_input(x, sigma)), levels.timestep(sigma), stage.strengths[asking]
            )
            output = rows[0] + (rows[1] - rows[0]) * recipe.cfg_scale if recipe.guided else rows[0]
            denoised = to_denoised(x, output, sigma, prediction)
            if repainted is None or latent is None:
                return denoised
            return Deferred(x.shape, np.where, (repainted, denoised, latent))

        def sampler() -> Iterator[sampling.Step]:
            nonlocal asking
            noise = Noise(seed, self._options.rng)
            start = recipe.start(noise((1, *self._cells(stage), self._model.latent_channels)), stage.sigmas, latent)
            for result in recipe.sample(denoise, cast(np.ndarray, Deferred.of(start)), stage.sigmas, levels, noise):
                asking += 1
                yield result

        def predict(call: Call, upcoming: Upcoming) -> np.ndarray:
            return self._session.predict(call.x.value(), call.timestep, conditioning, call.strengths, upcoming)

        began = time.perf_counter()
        for step, (x, denoised) in enumerate(lookahead.run(sampler(), predict)):
            if not np.isfinite(x).all():
                raise SdnetError(
                    f"step {step + 1} gave values that are not finite; try --type f32, a lower --cfg-scale or "
                    "weaker LoRAs, and check that the model file is whole"
                )
            yield x, denoised, time.perf_counter() - began
            began = time.perf_counter()

    def _cells(self, stage: Stage) -> tuple[int, int]:
        """The latent's rows and columns."""
        return stage.size[1] // self._model.downscale, stage.size[0] // self._model.downscale

    @cached_property
    def _text(self) -> text.EncodedPrompts:
        prepared = self._prepared
        with_encoders = self._model.text_encoders, self._session.encode_text
        return text.encode_prompts(prepared.prompt, prepared.negative, *with_encoders)

    def _conditioning(self, number: int) -> Conditioning:
        if number not in self._conditionings:
            stage, (hidden, pooled), added = self._prepared.stages[number], self._text, None
            if pooled is not None:
                added = self._model.unet.added_input(pooled, stage.size[1], stage.size[0]).reshape(len(pooled), -1)
            hints = self._prepared.inputs.hints(self._options.controls, stage.size)
            self._conditionings[number] = Conditioning(
                hidden,
                added,
                self._inpainting_input(stage) if self._model.inpainting else None,
                tuple(np.asarray(hint, np.float32)[None] / 255 for hint in hints),
            )
        return self._conditionings[number]

    @cached_property
    def _start(self) -> np.ndarray | None:
        start = self._prepared.inputs.start
        if start is None or starts_from_noise(self._options, self._model):
            return None
        return self._session.encode_image(pictures.to_array(start))

    @cached_property
    def _repainted_pixels(self) -> np.ndarray | None:
        """(height, width), true where the mask has at least half of its brightest value."""
        if self._prepared.inputs.mask is None:
            return None
        mask = np.asarray(self._prepared.inputs.mask)
        return mask > mask.max() // 2

    @cached_property
    def _repainted_cells(self) -> np.ndarray | None:
        """An ordinary UNet knows nothing of the mask, so the other cells are held to the original at every step."""
        if self._repainted_pixels is None or self._model.inpainting:
            return None
        (rows, columns), side = self._cells(self._prepared.stages[0]), self._model.downscale
        return self._repainted_pixels.reshape(1, rows, side, columns, side, 1).max(axis=(2, 4))

    def _inpainting_input(self, stage: Stage) -> np.ndarray:
        """The mask, then the latent of the picture with grey under the mask. With no mask, all is repainted."""
        start, side, (width, height) = self._prepared.inputs.start, self._model.downscale, stage.size
        if start is None or self._repainted_pixels is None:
            mask, pixels = np.ones((1, height, width, 1), np.float32), np.zeros((1, height, width, 3), np.float32)
        else:
            mask = self._repainted_pixels.astype(np.float32)[None, :, :, None]
            pixels = pictures.to_array(start) * (1 - mask)
        return np.concatenate([mask[:, ::side, ::side], self._session.encode_image(pixels)], axis=-1)

    def _enlarge(self, latent: np.ndarray, stage: Stage) -> np.ndarray:
        upscaler = self._options.hires_upscaler
        if not enlarges_pixels(self._options):
            return pictures.resize_latent(latent, *self._cells(stage), _LATENT_UPSCALERS[upscaler])
        enlarged = pictures.resize_picture(self._decode(latent), stage.size, nearest=upscaler == "Nearest")
        return self._session.encode_image(pictures.to_array(enlarged))

    def _decode(self, latent: np.ndarray) -> Image.Image:
        began = time.perf_counter()
        pixels = self._session.decode(latent)
        self.decode_seconds += time.perf_counter() - began
        picture = pictures.to_picture(pixels)
        if previewer := _previewers.get(self._model.vae or self._model.taesd):
            previewer.learn(latent, picture)
        return picture


def _preview(model: Model, latent: np.ndarray) -> Image.Image:
    fresh = pictures.Previewer(sdxl=model.family is Family.SDXL, channels=model.latent_channels)
    return _previewers.setdefault(model.vae or model.taesd, fresh)(latent)
