"""Draws one picture, or one tile, on one session."""

from __future__ import annotations

import copy
import math
import time
from collections.abc import Callable, Hashable, Iterator, Sequence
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
from sdnet.pipeline.passes import Pass, noise_of
from sdnet.pipeline.prepare import Prepared, starts_from_noise
from sdnet.pipeline.prompting import MAX_READINGS, Reading
from sdnet.pipeline.steps import Steps
from sdnet.runs import Arrays, Phase, Stage
from sdnet.sampling import Iterate, Noise
from sdnet_proto.errors import SdnetError
from sdnet_proto.halves import widened


class Shared:
    """Among all the drawings of one call."""

    def __init__(self, enlarge: Enlarger, decode_seconds: list[float]) -> None:
        self.enlarge, self.decode_seconds = enlarge, decode_seconds
        self.texts = Recent(MAX_READINGS)  # a grid's cells and a picture's tiles mostly have one prompt


class Drawing:
    """The text, the starting picture and the hints are worked out once, and serve the whole batch."""

    def __init__(self, prepared: Prepared, session: Session, shared: Shared) -> None:
        self._prepared, self._session, self._shared = prepared, session, shared
        self._options, self._space = prepared.options, prepared.model.latent
        self._model = prepared.model.for_preset(prepared.recipe.preset)
        self._conditionings: dict[int, dict[Hashable, Arrays]] = {}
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

    def draw(self, noise: Callable[[], Noise], steps: Steps) -> Image.Image:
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
        return self._decode(latent)

    def _sample(
        self, number: int, latent: np.ndarray | None, noise: Noise
    ) -> Iterator[tuple[np.ndarray, np.ndarray, float]]:
        pass_, model = self._prepared.passes[number], self._model
        if not pass_.steps:
            return
        conditionings, repainted, recipe = self._conditioning(number), self._repainted_cells, pass_.recipe
        process = noise_of(model, self._options, pass_.size)
        lookahead, predictions = Lookahead(), iter(pass_.predictions)
        latest: tuple[Any, Any, float]  # x, the negative prompt's output and sigma

        def denoised(x: Any, output: Any, sigma: float) -> Any:
            clean = process.denoised(x, output, sigma)
            is_whole = repainted is None or latent is None
            return clean if is_whole else Deferred(x.shape, np.where, (repainted, clean, latent))

        def denoise(x: Any, sigma: float) -> Any:
            """Takes and gives Deferred arrays, on which the samplers compute as on numpy's."""
            nonlocal latest
            step, strengths, runs = next(predictions)
            inputs = model.step_inputs(x, Moment(sigma, pass_.sigmas[step + 1], strengths, recipe.cfg_scale))
            rows: Any = [lookahead.ask(run.phase, inputs, x.shape, run.reading) for run in runs]
            output = unguided = rows[0][0]
            for run, own in zip(runs, rows, strict=True) if runs[0].phase.guided else ():
                output = output + (own[-1] - unguided) * (recipe.guidance * run.weight)
            latest = x, unguided, sigma
            return denoised(x, output, sigma)

        def sampler() -> Iterator[Iterate]:
            start = recipe.start(noise((1, *self._cells(pass_), self._space.channels)), pass_.sigmas, process, latent)
            x = cast(np.ndarray, Deferred.of(start))
            return recipe.sample(denoise, x, pass_.sigmas, process, noise, lambda: denoised(*latest), pass_.highest)

        def predict(call: DenoiserCall, upcoming: Upcoming) -> np.ndarray:
            inputs, job = {**conditionings[call.job], **call.values()}, (self._identity, number, call.job)
            return widened(self._session.run(call.phase, inputs, job, upcoming)["y"])

        began = self._clock()
        for step, (x, clean) in enumerate(lookahead.run(sampler(), predict)):
            if not np.isfinite(x).all():
                raise SdnetError(
                    f"step {step + 1} gave values that are not finite; try --type f32, a lower --cfg-scale or "
                    "weaker LoRAs, and check that the model file is whole"
                )
            yield x, clean, self._clock() - began
            began = self._clock()

    def _clock(self) -> float:
        """It stands still while a graph is uploaded or loaded, so that a first step shows its own time."""
        return time.perf_counter() - self._session.loading_seconds

    def _learn_colours(self) -> None:
        """For previews of a first picture. A few cells for each channel show what the VAE makes of it."""
        side = math.ceil(2 * math.sqrt(self._space.channels))
        self._decode(Noise(0)((1, side, side, self._space.channels)))

    def _cells(self, pass_: Pass) -> tuple[int, int]:
        return self._space.cells(pass_.size)

    @cached_property
    def _texts(self) -> dict[Reading, Arrays]:
        options, inputs = self._options, self._prepared.inputs
        settings: tuple[object, ...] = (
            *(self._prepared.model, options.clip_skip, options.embd_dir, options.ip_adapter_strength),
            *(options.prompt_syntax, options.emphasis, options.pad_prompts),
            *map(id, (*inputs.references, *inputs.image_prompt)),
        )
        return {
            reading: self._shared.texts.get((reading, settings), partial(self._model.encode, text, self._session.run))
            for reading, text in self._prepared.texts.items()
        }

    def _conditioning(self, number: int) -> dict[Hashable, Arrays]:
        """By the reading."""
        if number not in self._conditionings:
            pass_, encoded = self._prepared.passes[number], self._texts
            hints = self._prepared.inputs.hints(self._options, pass_.size)
            canvas = Canvas(
                *pass_.size,
                [np.asarray(hint, np.float32)[None] / 255 for hint in hints],
                self._inpainting_input(pass_) if self._model.inpainting else None,
                self._references,
            )
            readings = {run.reading for prediction in pass_.predictions for run in prediction.runs}
            self._conditionings[number] = {each: self._model.condition(encoded[each], canvas) for each in readings}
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
        began, run = self._clock(), self._space.decoding(latent.shape[1], latent.shape[2], self._options.vae_tiling)
        pixels = self._session.run(Phase(Stage.DECODE, (run,)), {"x": latent})["y"]
        self._shared.decode_seconds.append(self._clock() - began)
        picture = pictures.to_picture(pixels)  # which takes f16 faster than widening it would
        if self._space.previewer.used:
            self._space.previewer.learn(latent, picture)
        return picture
