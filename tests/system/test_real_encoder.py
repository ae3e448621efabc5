"""Real weights with real outliers: SmolLM2 is Qwen3's network without the query and key norms. It is downloaded."""

from dataclasses import replace

import numpy as np
import pytest
import torch
import transformers

from sdnet.families.binding import hashed_weights
from sdnet.families.dit import encoder
from sdnet.files.sources import open_part
from sdnet.networks.qwen3 import Qwen3
from sdnet_kernels.devices import open_backend
from sdnet_kernels.engine import Engine
from sdnet_proto.evaluate import local_bytes
from sdnet_proto.reports import LoadOptions
from support.gguf_files import rounded

pytestmark = pytest.mark.full_size

NAME, STATES = "HuggingFaceTB/SmolLM2-135M-Instruct", (3, 12, 20, 29)
PROMPT = '<|im_start|>user\nA lighthouse at dusk, with a sign that says "OPEN".<|im_end|>\n<|im_start|>assistant\n'


def decibels(got, expected):
    """Of the worst token of the worst state. The first token's outliers would hide the others' errors."""
    got, expected = (np.reshape(each, (-1, 576)).astype(np.float64) for each in (got, expected))
    return -20 * np.log10((np.linalg.norm(got - expected, axis=1) / np.linalg.norm(expected, axis=1)).max())


def theirs(tokens, dtype, quantise):
    model = transformers.AutoModelForCausalLM.from_pretrained(NAME, dtype=dtype)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if quantise and "layers" in name and parameter.ndim == 2:
                parameter.copy_(torch.tensor(rounded(parameter.float().numpy(), quantise.upper())))
        states = model(torch.tensor([tokens]), output_hidden_states=True).hidden_states
    return torch.cat([states[index] for index in STATES], -1).float().numpy()


@pytest.mark.parametrize(
    ("dtype", "quantise"), [("f32", ""), ("f16", ""), ("bf16", ""), ("f32", "q8_0"), ("f16", "q8_0")]
)
@pytest.mark.parametrize("device", ["cpu", "opencl"])
def test_the_states_match_transformers(device, dtype, quantise):
    backend = open_backend(device)
    if dtype not in backend.device.dtypes:
        pytest.skip(f"{backend.device.name} does not compute in {dtype}")
    part = encoder.encoder_part(open_part(NAME, "text encoder", "text_encoder"))
    config = replace(encoder.encoder_config(part, 1e6), layers=STATES[-1])
    [weights] = hashed_weights([encoder.bind_encoder(part, config).quantised(quantise)])
    net, tokens = (
        Qwen3(config, weights, part.tensors[encoder.TABLE]),
        transformers.AutoTokenizer.from_pretrained(NAME)(PROMPT).input_ids,
    )
    engine, options = Engine(backend), LoadOptions(dtype)
    graph = encoder.text_graph(net, STATES, 1, len(tokens))
    places = np.arange(len(tokens))[None, :, None].repeat(3, 2)
    given = encoder.text_inputs(net, [len(tokens)], net.embed(tokens)[None], places)
    ours = engine.run(graph, local_bytes, options, given)["text"].astype(np.float32) * encoder.STATE_SCALE
    exact, narrow = (
        theirs(tokens, kind, quantise)
        for kind in (torch.float32, getattr(torch, {"f16": "half", "bf16": "bfloat16"}.get(dtype, "float")))
    )
    least = 75 if dtype == "f32" else decibels(narrow, exact) - 3
    print(f"{device} {dtype} {quantise}: {decibels(ours, exact):.1f} dB against {least:.1f}")
    assert engine.load(graph, local_bytes, options).dtype == dtype
    assert decibels(ours, exact) >= least
