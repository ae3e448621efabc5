"""Draws one picture, or one tile, on one session."""

from __future__ import annotations

import copy
import math
import time
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, partial
from typing import Any, cast

import numpy as np
from PIL import Image

from sdnet import pictures
from sdnet.cluster import Deferred, DenoiserCall, Lookahead, Session, Upcoming
from sdnet.families import Canvas, Moment
from sdnet.pipeline.enlargement import LATENT_UPSCALERS
from sdnet.pipeline.enlarging import Enlarger
from sdnet.pipeline.library import Recent
from sdnet.pipeline.prepare import Pass, Prepared, noise_of, starts_from_noise
from sdnet.pipeline.steps import Steps
from sdnet.runs import Arrays, Phase, Stage
from sdnet.sampling import Iterate, Noise
from sdnet_proto.errors import SdnetError
from sdnet_proto.halves import widened

Normals = Callable[[tuple[int, ...]], np.ndarray]


class Shared:
    """Among all the drawings of one call."""

    def __init__(self, enlarge: Enlarger, decode_seconds: list[float]) -> None:
        self.enlarge, self.decode_seconds = enlarge, decode_seconds
        self.texts = Recent(16)  # a grid's cells and a picture's tiles mostly have one prompt


class Drawing:
    """The text, the starting picture and the hints are worked out once, and serve the whole batch."""

    def __init__(self, prepared: Prepared, session: Session, shared: Shared) -> None:
        self._prepared, self._session, self._shared = prepared, session, shared
        self._options, self._model, self._space = prepared.options, prepared.model, prepared.model.latent
        self._conditionings: dict[int, Arrays] = {}
        self._identity = object()  # keeps its jobs apart from other drawings' on the workers

    def on(self, sessions: Sequence[Session]) -> list[Drawing]:
        """One for each session, to draw side by side. They share all that is worked out once."""
        if len(sessions) == 1:
            return [self]
        for number in range(len(self._prepared.passes)):
            self._conditioning(number)
        _ = self._start, self._repainted_cells
        drawings = [copy.copy(self) for _ in sessions]
        for drawing, session in zip(drawings, sessions, strict=True):
            drawing._session = session
        return drawings

    def draw(self, noise: Callable[[], Normals], steps: Steps) -> Image.Image:
        """`noise` gives each pass its source."""
        prepared, previewer = self._prepared, self._space.previewer
        self._conditioning(0)  # the text comes first, as the cluster expects when it loads ahead
        latent = self._start
        steps.begin()
        for number, pass_ in enumerate(prepared.passes):
            if number:
                assert latent is not None
                latent = self._enlarge(latent, pass_)
            for x, denoised, seconds in self._sample(number, latent, noise()):
                latent = x
                steps.add(seconds, partial(previewer, denoised))
                if previewer.used and not previewer.has_colours and steps.left:
                    self._learn_colours()
        assert latent is not None
        picture, inputs = self._decode(latent), prepared.inputs
        if inputs.start is None or inputs.mask is None:
            return picture
        # The VAE alters every pixel a little, so what the mask keeps is taken from the original.
        soft = inputs.mask if inputs.region else pictures.blur_mask(inputs.mask, self._options.mask_blur)
        picture = Image.composite(picture, inputs.start.convert(picture.mode), soft)
        return inputs.region.paste(picture) if inputs.region else picture

    def _sample(
        self, number: int, latent: np.ndarray | None, noise: Normals
    ) -> Iterator[tuple[np.ndarray, np.ndarray, float]]:
        pass_, recipe, model = self._prepared.passes[number], self._prepared.recipe, self._model
        if not pass_.steps:
            return
        conditioning, repainted = self._conditioning(number), self._repainted_cells
        process = noise_of(model, self._options, pass_.size)
        lookahead, asking = Lookahead(), 0

        def denoise(x: Any, sigma: float) -> Any:
            """Takes and gives Deferred arrays, on which the samplers compute as on numpy's."""
            inputs = model.step_inputs(x, Moment(sigma, pass_.sigmas[asking + 1], pass_.strengths[asking]))
            rows: Any = lookahead.ask(pass_.phases[asking], inputs, x.shape)
            output = rows[0] + (rows[1] - rows[0]) * recipe.cfg_scale if recipe.guided else rows[0]
            denoised = process.denoised(x, output, sigma)
            if repainted is None or latent is None:
                return denoised
            return Deferred(x.shape, np.where, (repainted, denoised, latent))

        def sampler() -> Iterator[Iterate]:
            nonlocal asking
            start = recipe.start(noise((1, *self._cells(pass_), self._space.channels)), pass_.sigmas, process, latent)
            for result in recipe.sample(denoise, cast(np.ndarray, Deferred.of(start)), pass_.sigmas, process, noise):
                asking += 1
                yield result

        def predict(call: DenoiserCall, upcoming: Upcoming) -> np.ndarray:
            job = self._identity, number
            return widened(self._session.run(call.phase, {**conditioning, **call.values()}, job, upcoming)["y"])

        began = time.perf_counter()
        for step, (x, denoised) in enumerate(lookahead.run(sampler(), predict)):
            if not np.isfinite(x).all():
                raise SdnetError(
                    f"step {step + 1} gave values that are not finite; try --type f32, a lower --cfg-scale or "
                    "weaker LoRAs, and check that the model file is whole"
                )
            yield x, denoised, time.perf_counter() - began
            began = time.perf_counter()

    def _learn_colours(self) -> None:
        """For previews of a first picture. A few cells for each channel show what the VAE makes of it."""
        side = math.ceil(2 * math.sqrt(self._space.channels))
        self._decode(Noise(0)((1, side, side, self._space.channels)))

    def _cells(self, pass_: Pass) -> tuple[int, int]:
        return self._space.cells(pass_.size)

    @cached_property
    def _text(self) -> Arrays:
        options, inputs = self._options, self._prepared.inputs
        negative = options.negative_prompt if self._prepared.recipe.guided else None
        key: tuple[object, ...] = (
            *(self._model, options.prompt, negative, options.clip_skip, options.embd_dir, options.ip_adapter_strength),
            *map(id, (*inputs.references, *inputs.image_prompt)),
        )
        return self._shared.texts.get(key, partial(self._model.encode, self._prepared.text, self._session.run))

    def _conditioning(self, number: int) -> Arrays:
        if number not in self._conditionings:
            pass_, encoded = self._prepared.passes[number], self._text
            hints = self._prepared.inputs.hints(self._options, pass_.size)
            canvas = Canvas(
                *pass_.size,
                [np.asarray(hint, np.float32)[None] / 255 for hint in hints],
                self._inpainting_input(pass_) if self._model.inpainting else None,
                self._references,
            )
            self._conditionings[number] = self._model.condition(encoded, canvas)
        return self._conditionings[number]

    @cached_property
    def _references(self) -> list[np.ndarray]:
        return [self._encode(pictures.to_array(picture)) for picture in self._prepared.inputs.references]

    @cached_property
    def _start(self) -> np.ndarray | None:
        start = self._prepared.inputs.start
        if start is None or starts_from_noise(self._options, self._model):
            return None
        return self._encode(pictures.to_array(start))

    @cached_property
    def _repainted_pixels(self) -> np.ndarray | None:
        """(height, width), true where the mask has at least half of its brightest value."""
        if self._prepared.inputs.mask is None:
            return None
        mask = np.asarray(self._prepared.inputs.mask)
        return mask > mask.max() // 2

    @cached_property
    def _repainted_cells(self) -> np.ndarray | None:
        """An ordinary model knows nothing of the mask, so the other cells are held to the original at every step."""
        if self._repainted_pixels is None or self._model.inpainting:
            return None
        (rows, columns), side = self._cells(self._prepared.passes[0]), self._space.downscale
        return self._repainted_pixels.reshape(1, rows, side, columns, side, 1).max(axis=(2, 4))

    def _inpainting_input(self, pass_: Pass) -> np.ndarray:
        """The mask, then the latent of the picture with grey under the mask. With no mask, all is repainted."""
        start, side, (width, height) = self._prepared.inputs.start, self._space.downscale, pass_.size
        if start is None or self._repainted_pixels is None:
            mask, pixels = np.ones((1, height, width, 1), np.float32), np.zeros((1, height, width, 3), np.float32)
        else:
            mask = self._repainted_pixels.astype(np.float32)[None, :, :, None]
            pixels = pictures.to_array(start) * (1 - mask)
        return np.concatenate([mask[:, ::side, ::side], self._encode(pixels)], axis=-1)

    def _enlarge(self, latent: np.ndarray, pass_: Pass) -> np.ndarray:
        if (how := self._prepared.between) is None:
            method = LATENT_UPSCALERS[self._options.hires_upscaler]
            return pictures.resize_latent(latent, *self._cells(pass_), method, self._space.packing)
        return self._encode(pictures.to_array(self._shared.enlarge(self._decode(latent), how)))

    def _encode(self, pixels: np.ndarray) -> np.ndarray:
        if self._space.alpha and pixels.shape[3] == 3:
            pixels = np.concatenate([pixels, np.ones_like(pixels[..., :1])], -1)
        run = self._space.encoding(*self._space.cells((pixels.shape[2], pixels.shape[1])), self._options.vae_tiling)
        return widened(self._session.run(Phase(Stage.ENCODE, (run,)), {"x": pixels})["y"])

    def _decode(self, latent: np.ndarray) -> Image.Image:
        began, run = (
            time.perf_counter(),
            self._space.decoding(latent.shape[1], latent.shape[2], self._options.vae_tiling),
        )
        pixels = self._session.run(Phase(Stage.DECODE, (run,)), {"x": latent})["y"]
        self._shared.decode_seconds.append(time.perf_counter() - began)
        picture = pictures.to_picture(pixels)  # which takes f16 faster than widening it would
        if self._space.previewer.used:
            self._space.previewer.learn(latent, picture)
        return picture
