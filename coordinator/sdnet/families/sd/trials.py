"""Small trial runs for what files do not say: whose latents a VAE decodes, and what a UNet predicts.

A trial gives an answer only when nothing else could explain its output. It runs once for each set of weights.
"""

from __future__ import annotations

import hashlib

import numpy as np

from sdnet.families.interface import DENOISER
from sdnet.families.sd import graphs
from sdnet.families.sd.prompts import POSITIONS
from sdnet.families.sd.unet import UNet
from sdnet.families.sd.versions import COLOURS, Version
from sdnet.files.integrity import read_record, write_record
from sdnet.networks import Taesd, Vae
from sdnet.networks.layers import Weights
from sdnet.runs import Blueprint, Phase, PhaseKind, Run, Runner
from sdnet.sampling import Diffusion, Noise
from sdnet_proto import ops
from sdnet_proto.evaluate import evaluate
from sdnet_proto.fusion import fuse
from sdnet_proto.graph import Graph
from sdnet_proto.halves import widened
from sdnet_proto.home import home

VERSION = 1  # raise it when a trial changes
UNSURE = "unsure"

# Stability AI's VAEs correlate by about 0.95 with their own family's colours, and by under 0.6 with the other's.
_LEAST_CORRELATION, _LEAST_LEAD = 0.85, 0.2
# The bits of each number are the signs of a patch's four channels. They are shuffled, so that neighbours differ.
_PATCHES = (2, 11, 3, 10, 0, 4, 7, 5, 14, 12, 6, 9, 13, 8, 1, 15)
_PATCH_CELLS = 2
_LAST_TIMESTEP, _EARLY_TIMESTEP = 999, 300


class TrialResult:
    """What one trial found for one set of weights. It is kept under SDNET_HOME."""

    def __init__(self, trial: str, weights: Weights, choices: tuple[str, ...]) -> None:
        digest = hashlib.sha256("".join(weights[name].key for name in sorted(weights)).encode()).hexdigest()
        self._file = home() / "trials" / f"v{VERSION}" / f"{trial}-{digest}.json"
        record = read_record(self._file)
        self.found: str | None = record if isinstance(record, str) and record in (*choices, UNSURE) else None

    def keep(self, found: str) -> None:
        self.found = found
        write_record(self._file, found)


def latents_of(decoder: Vae | Taesd) -> Version | None:
    """Return SD 1.x, which stands for SD 2 too, or SDXL. It runs in numpy, before any planning or upload."""
    trial = TrialResult("latents", decoder.weights, (Version.SD1, Version.SDXL))
    if trial.found is None:
        trial.keep(_try_decoder(decoder))
    return next((version for version in Version if version == trial.found), None)


def _try_decoder(decoder: Vae | Taesd) -> str:
    """Decode 16 flat patches, and compare their colours with those that each family's latents stand for."""
    patches = np.array([[0.7 if number & bit else -0.7 for bit in (8, 4, 2, 1)] for number in _PATCHES], np.float32)
    latent = patches.reshape(1, 4, 4, 4).repeat(_PATCH_CELLS, 1).repeat(_PATCH_CELLS, 2)
    with np.errstate(all="ignore"):
        pixels = _in_numpy(graphs.decoder_graph(decoder, *latent.shape[1:3]), latent)
    side = pixels.shape[1] // 4
    colours = pixels.reshape(4, side, 4, side, 3).mean((1, 3)).reshape(16, 3)
    scores = {
        version: _correlation(colours, patches @ np.array(COLOURS[version][:4]))
        for version in (Version.SD1, Version.SDXL)
    }
    worse, better = sorted(scores, key=scores.__getitem__)
    is_sure = scores[better] >= _LEAST_CORRELATION and scores[better] - scores[worse] >= _LEAST_LEAD
    return better if is_sure else UNSURE


def _in_numpy(graph: Graph, x: np.ndarray) -> np.ndarray:
    """Run a graph with each operation's numpy reference, which is quick enough for a very small picture."""
    program = fuse(graph)
    values = list[np.ndarray]()
    for node in program.nodes:
        if isinstance(node.op, ops.Input):
            values.append(x)
            continue
        items, rows, columns = np.indices(node.shape[:3]).reshape(3, -1)
        inputs = [values[source] for source in node.inputs]
        weights = [evaluate(weight).floats() for weight in node.weights]
        result = node.op.reference(inputs, weights, (items, rows, columns))
        values.append(result.reshape(node.shape).astype(np.float32))
    return values[program.outputs["y"][0].position]


def _correlation(first: np.ndarray, second: np.ndarray) -> float:
    """Correlate two arrays after subtracting each channel's mean. It is 0 if one is flat or not finite."""
    with np.errstate(all="ignore"):
        first, second = (each.reshape(-1, each.shape[-1]) for each in (first, second))
        first, second = first - first.mean(0), second - second.mean(0)
        return float(np.nan_to_num((first * second).sum() / (np.linalg.norm(first) * np.linalg.norm(second))))


def sd2_prediction(unet: UNet, run: Runner) -> str:
    """A1111's test: at the last timestep a noise predictor echoes a flat input, and a v predictor does not."""
    flat = np.full((1, 8, 8, unet.config.out_channels), 0.5, np.float32)
    output = _predicted(unet, run, flat, [_LAST_TIMESTEP], text=0.5)
    return "v" if (output - flat).mean() < -1 else "epsilon"


def unmarked_prediction(unet: UNet, process: Diffusion, run: Runner) -> str:
    """Try a model of a version that nearly always predicts the noise, by showing its UNet pure noise.

    At an early timestep, the output of any trained UNet follows that noise, and that of an untrained one does not. At
    the last timestep, a noise predictor gives all of the noise back, while v holds almost none of it.
    """
    noise = Noise(0)((2, 16, 16, unet.config.out_channels))
    timesteps = [_EARLY_TIMESTEP, _LAST_TIMESTEP]
    sigmas = process.sigmas(timesteps).tolist()
    latents = np.stack([process.model_input(each * sigma, sigma) for each, sigma in zip(noise, sigmas, strict=True)])
    early, last = _predicted(unet, run, latents, timesteps, text=0)
    if _correlation(_detail(early), _detail(noise[0])) < 0.5:  # the demo has 0.85, and random weights about 0.1
        return UNSURE
    echo = float((last * noise[1]).sum() / np.square(noise[1]).sum())
    if abs(echo) < 0.3:
        return "v"
    return "epsilon" if echo > 0.7 else UNSURE


def _detail(latent: np.ndarray) -> np.ndarray:
    """Remove what is smooth, such as the picture that a UNet imagines under the noise."""
    return np.diff(np.diff(latent, axis=0), axis=1)


def _predicted(unet: UNet, run: Runner, latents: np.ndarray, timesteps: list[int], text: float) -> np.ndarray:
    config, (batch, side, _, _) = unet.config, latents.shape
    if extra := config.in_channels - config.out_channels:  # an inpainting UNet is told to repaint everything
        mask = np.broadcast_to(np.eye(1, extra, dtype=np.float32), (batch, side, side, extra))
        latents = np.concatenate([latents, mask], -1)
    inputs = {
        "latent": latents,
        "time": np.concatenate([unet.time_input(timestep) for timestep in timesteps]),
        "text": np.full((batch, POSITIONS, 1, config.text_width), text, np.float32),
    }
    if config.added_width:
        inputs["added"] = unet.added_input(np.zeros((batch, config.added_width - 6 * config.size_width)), 1024, 1024)
    trial = Run(DENOISER, Blueprint(graphs.trial_graph, (unet, side, batch, POSITIONS)))
    return widened(run(Phase(PhaseKind.SAMPLING, (trial,)), inputs)["y"])
