"""diffusers' own pipelines for the transformer families, small and with random weights, and their folders.

`family` is one of FAMILIES, or "flux3-base". Encoders are as deep as their family's states need.
"""

import copy
import gzip
import json
import re
import tempfile
from functools import cache
from importlib.resources import files
from pathlib import Path

import diffusers
import torch
import transformers
from transformers.convert_slow_tokenizer import TikTokenConverter

from support.gguf_files import write_gguf
from support.small_models import draw, save

FAMILIES = ("klein", "z-image", "flux3", "qwen-image")
TEXT_WIDTH = 32
WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_SPECIAL = dict(enumerate(["<|endoftext|>", "<|im_start|>", "<|im_end|>"]))
_SPECIAL |= {9: "<|vision_start|>", 10: "<|vision_end|>", 12: "<|image_pad|>", 24: "<think>", 25: "</think>"}
_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content if m.content is string else m.content[0].text }}"
    "<|im_end|>\n{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n"
    "{% if enable_thinking is false %}{{ '<think>\\n\\n</think>\\n\\n' }}{% endif %}{% endif %}"
)


@cache
def tokenizer():
    with tempfile.NamedTemporaryFile() as file:
        file.write(gzip.decompress((files("sdnet") / "data/qwen/vocabulary.tiktoken.gz").read_bytes()))
        file.flush()
        core = TikTokenConverter(vocab_file=file.name, pattern=WORDS).converted()
    core.add_special_tokens([_SPECIAL.get(index, f"<|unused_{index}|>") for index in range(26)])
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, pad_token=_SPECIAL[0], chat_template=_TEMPLATE)


class _Processor:
    """Qwen3-VL's, less its videos, which need torchvision."""

    def __init__(self):
        self.tokenizer = tokenizer()
        size = {"shortest_edge": 32 * 32, "longest_edge": 4096 * 4096}
        self._pictures = transformers.Qwen2VLImageProcessorPil(
            patch_size=16, size=size, image_mean=[0.5] * 3, image_std=[0.5] * 3
        )

    def apply_chat_template(self, messages, tokenize=False, **options):
        made = self.tokenizer.apply_chat_template(messages, tokenize=tokenize, **options)
        return [made] if tokenize else made

    def __call__(self, text, images=None, **options):
        seen = self._pictures(images, return_tensors="pt") if images else {}
        counts = iter(seen["image_grid_thw"].prod(1).tolist() if images else ())
        text = [re.sub(r"<\|image_pad\|>", lambda found: found[0] * (next(counts) // 4), each) for each in text]
        words = self.tokenizer(text, **options)
        kinds = (words["input_ids"] == self.tokenizer.convert_tokens_to_ids("<|image_pad|>")).long()
        return transformers.BatchFeature({**words, **seen, "mm_token_type_ids": kinds})


def _filled(module):
    """Rounded to f16, so that any file holds the same values."""
    for name, value in module.state_dict().items():
        if value.is_floating_point():
            gain = value.squeeze().ndim == 1 and name.endswith(("gamma", "running_var"))
            shape = (value.numel(),) if gain else tuple(value.shape)
            drawn = torch.tensor(draw(f"{name}.weight" if gain else name, shape)).float().reshape(value.shape)
            value.copy_(drawn * shape[-1] ** 0.5 if re.search("embed_tokens|pad_token|pos_embed", name) else drawn)
    return module.eval()


def _encoder(layers, vision):
    text = {"hidden_size": TEXT_WIDTH, "intermediate_size": 64, "num_hidden_layers": layers, "vocab_size": 151936}
    text |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16}
    if not vision:
        config = transformers.Qwen3Config(**text, rope_theta=1e6, tie_word_embeddings=True)
        return transformers.Qwen3ForCausalLM(config)
    text["rope_parameters"] = {"mrope_interleaved": True, "mrope_section": [4, 2, 2], "rope_theta": 5e6}
    tower = {"depth": 3, "hidden_size": 32, "intermediate_size": 48, "num_heads": 2, "out_hidden_size": TEXT_WIDTH}
    tower |= {"deepstack_visual_indexes": [0, 2], "num_position_embeddings": 25}
    config = transformers.Qwen3VLConfig(text_config=text, vision_config=tower, tie_word_embeddings=True)
    return transformers.Qwen3VLForConditionalGeneration(config)


def _parts(family):
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler
    vae = {"block_out_channels": [32] * 4, "layers_per_block": 1, "latent_channels": 8}
    vae |= {"down_block_types": ["DownEncoderBlock2D"] * 4, "up_block_types": ["UpDecoderBlock2D"] * 4}
    heads = {"attention_head_dim": 32, "num_attention_heads": 2, "num_layers": 2, "in_channels": 32}
    flux = heads | {"num_single_layers": 3, "axes_dims_rope": [8] * 4}
    if family == "klein":
        denoiser = diffusers.Flux2Transformer2DModel(**flux, joint_attention_dim=3 * TEXT_WIDTH, guidance_embeds=False)
        return denoiser, _encoder(28, False), diffusers.AutoencoderKLFlux2(**vae), scheduler(use_dynamic_shifting=True)
    if family == "z-image":
        denoiser = diffusers.ZImageTransformer2DModel(
            in_channels=8, dim=96, n_layers=4, n_refiner_layers=1, n_heads=3, n_kv_heads=3, cap_feat_dim=TEXT_WIDTH,
            axes_dims=[8, 12, 12],
        )  # fmt: skip
        vae |= {"scaling_factor": 0.3611, "shift_factor": 0.1159, "use_quant_conv": False, "use_post_quant_conv": False}
        return denoiser, _encoder(4, False), diffusers.AutoencoderKL(**vae), scheduler(shift=3.0)
    if family.startswith("flux3"):
        denoiser = diffusers.Flux3Transformer2DModel(
            **flux, cond_in_channels=32, joint_attention_dim=8 * TEXT_WIDTH, flow_map=family == "flux3"
        )
        return denoiser, _encoder(33, True), diffusers.AutoencoderKLFlux2(**vae), scheduler(shift=6.93)
    denoiser = diffusers.QwenImage21Transformer2DModel(
        **heads | {"in_channels": 8}, out_channels=8, context_in_dim=TEXT_WIDTH, axes_dims_rope=[4, 14, 14]
    )
    autoencoder = diffusers.AutoencoderKLQwenImage21(
        base_dim=8, decoder_base_dim=12, z_dim=8, num_res_blocks=1,
        latents_mean=[0.1 * n for n in range(8)], latents_std=[1 + 0.1 * n for n in range(8)],
    )  # fmt: skip
    shifts = {"base_shift": 0.5, "max_shift": 0.9, "max_image_seq_len": 8192, "shift_terminal": 0.02}
    return denoiser, _encoder(4, True), autoencoder, scheduler(use_dynamic_shifting=True, **shifts)


@cache
def parts(family):
    *networks, scheduler = _parts(family)
    with torch.no_grad():
        return dict(
            zip(("transformer", "text_encoder", "vae"), map(_filled, networks), strict=True), scheduler=scheduler
        )


def write_folder(folder, family):
    for name, part in parts(family).items():
        part.save_pretrained(Path(folder, name))
    name = {"klein": "Flux2Klein", "z-image": "ZImage", "qwen-image": "QwenImage21"}.get(family, "Flux3Modular")
    Path(folder, "model_index.json").write_text(json.dumps({"_class_name": f"{name}Pipeline", "is_distilled": True}))
    return Path(folder)


def state(family, part):
    return {
        name: value.half().numpy() for name, value in parts(family)[part].state_dict().items() if "lm_head" not in name
    }


def write_files(folder, family, kind="F16"):
    """The options for a denoiser and an encoder in GGUF files of this kind, and a VAE."""
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    return {
        "diffusion_model": write_gguf(folder / f"{family}.gguf", state(family, "transformer"), kind),
        "llm": write_gguf(folder / f"llm-{family}.gguf", state(family, "text_encoder"), kind),
        "vae": save(folder / f"vae-{family}.safetensors", state(family, "vae")),
    }


def changed(family, part, change):
    """A copy of a part with `change(name, value)` for each of its tensors."""
    module = copy.deepcopy(parts(family)[part])
    module.load_state_dict({name: torch.as_tensor(change(name, value)) for name, value in module.state_dict().items()})
    return module


def reference(family, prompt, *, seed, guidance=1, negative="", references=(), replaced=(), **call):
    """`guidance` is counted as sdnet counts it. `replaced` has parts to use in place of the family's."""
    made = parts(family) | dict(replaced)
    call |= {"prompt": prompt, "generator": torch.Generator().manual_seed(seed)}
    call |= {"image": list(references)} if references else {}
    call |= {"negative_prompt": negative} if guidance != 1 and family != "klein" else {}
    if family.startswith("flux3"):
        blocks = diffusers.Flux3DistilledAutoBlocks() if family == "flux3" else diffusers.Flux3AutoBlocks()
        del blocks.sub_blocks["prompt_upsampler"]  # another language model, which rewrites the prompt
        pipeline = blocks.init_pipeline()
        guider = {} if family == "flux3" else {"guider": diffusers.ClassifierFreeGuidance(guidance)}
        pipeline.register_components(**made, **guider, tokenizer=_Processor())
        pipeline.set_progress_bar_config(disable=True)
        return pipeline(**call, output="images")[0]
    if family == "klein":
        pipeline = diffusers.Flux2KleinPipeline(**made, tokenizer=tokenizer(), is_distilled=guidance == 1)
        call["guidance_scale"] = guidance
    elif family == "z-image":
        kind = diffusers.ZImageImg2ImgPipeline if "strength" in call else diffusers.ZImagePipeline
        pipeline, call["guidance_scale"] = kind(**made, tokenizer=tokenizer()), guidance - 1
    else:
        pipeline, call["true_cfg_scale"] = diffusers.QwenImage21Pipeline(**made, processor=_Processor()), guidance
    pipeline.set_progress_bar_config(disable=True)
    return pipeline(**call).images[0]
