"""Calls a diffusion model's networks for one picture or tile: the text encoder, the denoiser and the VAE."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Hashable, Iterator
from functools import cache, cached_property, partial
from typing import Any, cast

import numpy as np
from PIL import Image

from sdnet import pictures
from sdnet.cluster import Deferred, DenoiserCall, Lookahead, Session, Upcoming
from sdnet.families import Canvas, Moment
from sdnet.families.interface import DENOISER
from sdnet.pipeline.model_cache import OnceCache
from sdnet.pipeline.noise_ahead import NoiseAhead
from sdnet.pipeline.passes import Pass, noise_of
from sdnet.pipeline.prepare import DiffusionSetup, reads_mask, starts_from_noise
from sdnet.pipeline.prompting import Reading
from sdnet.runs import Arrays, Phase, PhaseKind, Runner
from sdnet.sampling import Iterate, Noise
from sdnet_proto.errors import SdnetError
from sdnet_proto.halves import widened


class Drawing:
    """The text, the start picture and the hints are worked out once, by whichever session first needs them."""

    def __init__(self, diffusion: DiffusionSetup, texts: OnceCache, decode_seconds: list[float]) -> None:
        self.diffusion = diffusion
        self._options = diffusion.options
        self._space = diffusion.model.latent
        self._model = diffusion.model.for_preset(diffusion.recipe.preset)
        self._texts = texts
        self._decode_seconds = decode_seconds
        self._once = OnceCache(8)
        self._identity = object()  # keeps its jobs apart from other drawings' on the workers

    def conditioning(self, number: int, session: Session) -> dict[Hashable, Arrays]:
        """What the denoiser is given throughout a pass, for each reading of the prompts."""
        return self._once.get(("conditioning", number), partial(self._condition, number, session))

    def start_latent(self, session: Session) -> np.ndarray | None:
        start = self.diffusion.inputs.padded_start
        if start is None or starts_from_noise(self._options, self._model):
            return None
        return self._once.get("start", lambda: self.encode(pictures.to_array(start), session))

    def sample(
        self, number: int, latent: np.ndarray | None, noise: Noise, session: Session
    ) -> Iterator[tuple[np.ndarray, np.ndarray, float]]:
        """Run one pass. After each step, it yields the latent, the denoised latent and the step's seconds."""
        pass_ = self.diffusion.passes[number]
        model = self._model
        if not pass_.steps:
            return
        conditionings = self.conditioning(number, session)
        held = self._holding(latent)
        batches = _denoises_on_one_gpu(session)
        recipe = pass_.recipe
        process = noise_of(model, self._options, pass_.size)
        lookahead = Lookahead()
        predictions = iter(pass_.predictions)
        latest: tuple[Any, Any, float]  # x, the negative prompt's output and sigma

        def denoised(x: Any, output: Any, sigma: float) -> Any:
            return held(process.denoised(x, output, sigma))

        def denoise(x: Any, sigma: float) -> Any:
            """Takes and gives Deferred arrays, on which the samplers compute as on numpy's."""
            nonlocal latest
            step, strengths, runs, batched, is_stale = next(predictions)
            inputs = model.step_inputs(x, Moment(sigma, pass_.sigmas[step + 1], strengths, recipe.cfg_scale))
            if batched and batches:
                rows = lookahead.ask(batched, inputs, x.shape, tuple(run.reading for run in runs), 1 + len(runs))
            else:
                asked = (lookahead.ask(run.phase, inputs, x.shape, (run.reading,), is_stale=is_stale) for run in runs)
                rows = tuple(row for own in asked for row in own)
            output = unguided = rows[0]
            if runs[0].phase.guided:
                for run, row in zip(runs, rows[1:], strict=True):
                    output = output + (row - unguided) * (recipe.guidance * run.weight)
            latest = x, unguided, sigma
            return denoised(x, output, sigma)

        def sampler(later: Any) -> Iterator[Iterate]:
            start = recipe.start(
                noise((1, *self._space.cells(pass_.size), self._space.channels)), pass_.sigmas, process, latent
            )
            x = cast(np.ndarray, Deferred.of(start))
            return recipe.sample(denoise, x, pass_.sigmas, process, later, lambda: denoised(*latest), pass_.highest)

        @cache
        def job_inputs(readings: tuple[Reading, ...]) -> Arrays:
            own = [conditionings[reading] for reading in readings]
            return model.batched_inputs(own) if len(own) > 1 else own[0]

        def predict(call: DenoiserCall, upcoming: Upcoming) -> np.ndarray:
            inputs = {**job_inputs(call.job), **call.values()}
            job = (self._identity, number, call.job)
            return widened(session.run(call.phase, inputs, job, upcoming)["y"])

        began = _clock(session)
        with NoiseAhead(noise) as later:
            for step, (x, clean) in enumerate(lookahead.run(sampler(later), predict)):
                _check_finite(x, step)
                yield x, clean, _clock(session) - began
                began = _clock(session)

    def _holding(self, latent: np.ndarray | None) -> Callable[[Any], Any]:
        """Gives a denoised latent the cells of `latent` that the mask keeps, by arithmetic that a chain can do."""
        if self._repainted_cells is None or latent is None:
            return lambda clean: clean
        repainted = np.broadcast_to(self._repainted_cells, latent.shape).astype(np.float32, order="C")
        kept = latent * (1 - repainted)
        return lambda clean: clean * repainted + kept

    def learn_preview_colours(self, session: Session) -> None:
        """Decode a few cells for each channel, so that the previews of a first picture have the VAE's colours."""
        side = math.ceil(2 * math.sqrt(self._space.channels))
        self.decode(Noise(0)((1, side, side, self._space.channels)), session)

    def _condition(self, number: int, session: Session) -> dict[Hashable, Arrays]:
        pass_ = self.diffusion.passes[number]
        encoded = self.encoded_texts(session.run)  # the text comes first, as the cluster expects when it loads ahead
        hints = self.diffusion.inputs.hints(self._options, pass_.frame)
        canvas = Canvas(
            *pass_.size,
            [self._hint(hint, session) for hint in hints],
            self._inpainting_input(pass_, session) if reads_mask(self._options, self._model) else None,
            self._once.get("references", partial(self._encoded_references, session)),
        )
        readings = {run.reading for prediction in pass_.predictions for run in prediction.runs}
        return {reading: self._model.condition(encoded[reading], canvas) for reading in readings}

    def _hint(self, picture: Image.Image, session: Session) -> np.ndarray:
        if self._model.defaults.encodes_hints:
            return self.encode(pictures.to_array(picture), session)
        return np.asarray(picture, np.float32)[None] / 255

    def encoded_texts(self, run: Runner) -> dict[Reading, Arrays]:
        """A grid's cells and a picture's tiles mostly have one prompt, so the whole request shares these."""
        options = self._options
        inputs = self.diffusion.inputs
        pictures_seen = tuple(map(id, inputs.references))
        settings: tuple[object, ...] = (
            self.diffusion.model,
            options.clip_skip,
            options.embd_dir,
            options.ip_adapter_strength,
            options.prompt_syntax,
            options.emphasis,
            options.pad_prompts,
            pictures_seen,
        )

        def encode(text: Any) -> tuple[Arrays, object]:
            # The pictures are kept with the result, or others could be given their ids and be taken for them.
            return self._model.encode(text, run), inputs.references

        return {
            reading: {
                **self._texts.get((reading, settings), partial(encode, text))[0],
                **self._encoded_image_prompts(reading, text, run),
            }
            for reading, text in self.diffusion.texts.items()
        }

    def _encoded_image_prompts(self, reading: Reading, text: Any, run: Runner) -> Arrays:
        """These are shared whatever the prompt and the strengths are, also by the pictures of a folder."""
        prompts = self.diffusion.inputs.image_prompts
        if not prompts:
            return {}
        key = (self.diffusion.model, reading.negative is None, *(each.key for each in prompts))
        return self._texts.get(key, partial(self._model.encode_image_prompts, text, run))

    def _encoded_references(self, session: Session) -> list[np.ndarray]:
        return [self.encode(pictures.to_array(picture), session) for picture in self.diffusion.inputs.references]

    @cached_property
    def _repainted_cells(self) -> np.ndarray | None:
        """An ordinary model knows nothing of the mask, so the other cells are held to the original at every step."""
        inputs = self.diffusion.inputs
        if inputs.padded_mask is None or self._model.inpainting:
            return None
        rows, columns = self._space.cells(self.diffusion.passes[0].size)
        if inputs.extension:  # its cells are held less and less towards the new part, so the model joins the two
            return pictures.latent_mask(inputs.padded_mask, rows, columns)
        side = self._space.downscale
        return inputs.repainted_pixels.reshape(1, rows, side, columns, side, 1).max(axis=(2, 4))

    def _inpainting_input(self, pass_: Pass, session: Session) -> np.ndarray:
        """The mask, then the latent of the picture with grey under the mask. With no mask, all is repainted."""
        inputs = self.diffusion.inputs
        side = self._space.downscale
        width, height = pass_.size
        if inputs.mask is None or inputs.padded_start is None:
            mask, pixels = np.ones((1, height, width, 1), np.float32), np.zeros((1, height, width, 3), np.float32)
        else:
            mask = inputs.repainted_pixels.astype(np.float32)[None, :, :, None]
            pixels = pictures.to_array(inputs.padded_start) * (1 - mask)
        return np.concatenate([mask[:, ::side, ::side], self.encode(pixels, session)], axis=-1)

    def encode(self, pixels: np.ndarray, session: Session) -> np.ndarray:
        if self._space.alpha and pixels.shape[3] == 3:
            pixels = np.concatenate([pixels, np.ones_like(pixels[..., :1])], -1)
        run = self._space.encoding(*self._space.cells((pixels.shape[2], pixels.shape[1])), self._options.vae_tiling)
        return widened(session.run(Phase(PhaseKind.ENCODE, (run,)), {"x": pixels})["y"])

    def decode(self, latent: np.ndarray, session: Session) -> Image.Image:
        began = _clock(session)
        run = self._space.decoding(latent.shape[1], latent.shape[2], self._options.vae_tiling)
        pixels = session.run(Phase(PhaseKind.DECODE, (run,)), {"x": latent})["y"]
        self._decode_seconds.append(_clock(session) - began)
        picture = pictures.to_picture(pixels)  # which takes f16 faster than widening it would
        if self._space.previewer.used:
            self._space.previewer.learn(latent, picture)
        return picture


def _denoises_on_one_gpu(session: Session) -> bool:
    """There the prompts of AND are best run as one batch. Apart, two workers can share the guidance halves."""
    names = session.placement[DENOISER]
    return len(names) == 1 and not session.assignment.workers[names[0]].device.is_cpu


def _check_finite(x: np.ndarray, step: int) -> None:
    if not np.isfinite(x).all():
        raise SdnetError(
            f"step {step + 1} gave values that are not finite",
            remedy="try lower guidance or weaker LoRAs, and check that the model file is whole",
            usage="try --type f32, a lower --cfg-scale or weaker LoRAs, and check that the model file is whole",
        )


def _clock(session: Session) -> float:
    """It stands still while a graph is uploaded or loaded, so that a first step shows its own time."""
    return time.perf_counter() - session.loading_seconds
