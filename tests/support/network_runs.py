"""Runs one of sdnet's networks through the torch oracle, with diffusers' arguments and layouts."""

import numpy as np
import torch

from sdnet import networks
from sdnet.families import Canvas, Moment, Prompts
from sdnet.planning.joining import join_runs
from sdnet_proto.graph import Builder
from support.torch_oracle import run_graph


def run(build, **arrays):
    """`build` takes a Builder and a value for each array, and gives a list of values."""
    b = Builder("test")
    arrays = {name: np.asarray(array) for name, array in arrays.items() if array is not None}
    outputs = build(b, **{name: b.input(name, array.shape) for name, array in arrays.items()})
    results = run_graph(b.finish(**{str(index): value for index, value in enumerate(outputs)}), arrays)
    return [torch.tensor(results[str(index)]) for index in range(len(outputs))]


def channels_last(x):
    return x.permute(0, 2, 3, 1)


def planar(x):
    return x.permute(0, 3, 1, 2)


def noise(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


class GuidedStep:
    """One guided step's inputs, at a size that does not halve evenly."""

    def __init__(self, model, rows=7, columns=10):
        self.model, config = model, model.unet.config
        self.latent, self.timestep = noise(1, config.in_channels, rows, columns), 731.25
        self.text = noise(2, 77, config.text_width, seed=1)
        self.hint = noise(1, 3, rows * 8, columns * 8, seed=2).sigmoid()
        self.pooled = noise(2, model.text_encoders[-1].config.projection, seed=3) if config.added_width else None
        self.size = (rows * 8, columns * 8)

    def theirs(self, unet, controls=()):
        """`controls` holds pairs of a ControlNet and its strength."""
        sizes = torch.tensor([[*self.size, 0, 0, *self.size]] * 2)
        added = {} if self.pooled is None else {"added_cond_kwargs": {"text_embeds": self.pooled, "time_ids": sizes}}
        latent, timestep = self.latent.expand(2, -1, -1, -1), torch.tensor(self.timestep)
        with torch.no_grad():
            each = [
                net(latent[:, :4], timestep, self.text, self.hint, strength, return_dict=False, **added)
                for net, strength in controls
            ]
            if each:
                added["down_block_additional_residuals"] = [sum(p) for p in zip(*(d for d, _ in each), strict=True)]
                added["mid_block_additional_residual"] = sum(middle for _, middle in each)
            return unet(latent, timestep, self.text, **added).sample

    def ours(self, model=None, controls=()):
        """Through the family's own runs, joined as they are on one worker."""
        model, latent = model or self.model, channels_last(self.latent).numpy()
        runs = model.step(model.parse(Prompts("", "")), *latent.shape[1:3], dict(enumerate(net for net, _ in controls)))
        encoded = {"text": self.text.numpy()} | ({} if self.pooled is None else {"pooled": self.pooled.numpy()})
        hints, inpaint = (
            [channels_last(self.hint).numpy()] * len(controls),
            latent[..., 4:] if model.inpainting else None,
        )
        inputs = model.condition(encoded, Canvas(*self.size[::-1], hints, inpaint))
        inputs |= model.step_inputs(latent, Moment(1.0, 0.0, dict(enumerate(strength for _, strength in controls))))
        inputs |= {"latent": latent[..., :4], "time": model.unet.time_input(self.timestep)}
        return planar(torch.tensor(run_graph(join_runs(runs, halved=False), inputs)["y"]))


TOKENS = [49406, 320, 13717, 536, 18812, 49407, *[0] * 71]
END = TOKENS.index(49407)


def encode_text(encoder, clip_skip=None):
    """The hidden states, and the pooled output if there is one."""
    outputs = run(
        lambda b, x: list(filter(None, networks.clip(b, encoder, x, clip_skip))), x=encoder.embed(TOKENS)[None]
    )
    return outputs[0][:, :, 0], outputs[1][:, END, 0] if len(outputs) > 1 else None


def their_text(encoder):
    with torch.no_grad():
        return encoder(torch.tensor([TOKENS]), output_hidden_states=True)


def pretrained(kind, folder):
    """In f32, and with proof that the folder has exactly the weights that the library expects."""
    network, report = kind.from_pretrained(folder, output_loading_info=True)
    assert not report["missing_keys"] and not report["unexpected_keys"]
    return network.float().eval()


def randomised(network):
    """Fresh ControlNets and adapters hold zeros, and fresh norms ones, which would hide mistakes."""
    generator = torch.Generator().manual_seed(0)
    with torch.no_grad():
        for parameter in network.parameters():
            parameter += 0.05 * torch.randn(parameter.shape, generator=generator)
    return network.eval()
