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
from types import SimpleNamespace

import diffusers
import torch
import transformers
from diffusers.models.transformers import transformer_cosmos
from transformers.convert_slow_tokenizer import TikTokenConverter

from support.gguf_files import write_gguf
from support.small_models import draw, save

FAMILIES = ("klein", "z-image", "flux3", "qwen-image", "krea2", "anima")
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


@cache
def t5_tokenizer():
    lines = gzip.decompress((files("sdnet") / "data/t5/vocabulary.tsv.gz").read_bytes()).decode().splitlines()
    pieces = [(piece, float(score)) for piece, score in (line.split("\t") for line in lines)]
    return transformers.T5Tokenizer(vocab=pieces, extra_ids=0)


def _resized(mask, size, interpolation):
    return torch.nn.functional.interpolate(mask, size, mode=interpolation)


# Cosmos resizes its mask of padding with torchvision, which is not installed for this one call.
transformer_cosmos.transforms = SimpleNamespace(
    functional=SimpleNamespace(resize=_resized), InterpolationMode=SimpleNamespace(NEAREST="nearest")
)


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


def filled(module):
    """Rounded to f16, so that any file holds the same values."""
    for name, value in module.state_dict().items():
        if value.is_floating_point():
            gain = value.squeeze().ndim == 1 and name.endswith(("gamma", "running_var"))
            shape = (value.numel(),) if gain else tuple(value.shape)
            drawn = torch.tensor(draw(f"{name}.weight" if gain else name, shape)).float().reshape(value.shape)
            value.copy_(
                drawn * shape[-1] ** 0.5 if re.search(r"embed_tokens|pad_token|pos_embed|^embed\.", name) else drawn
            )
    return module.eval()


def _without_logits(encoder):
    """The pipelines read only its states. Scoring the whole vocabulary would take most of a reference's time."""
    encoder.lm_head.register_forward_pre_hook(lambda _, inputs: inputs[0][:, :0])
    return encoder


def _encoder(layers, vision):
    text = {"hidden_size": TEXT_WIDTH, "intermediate_size": 64, "num_hidden_layers": layers, "vocab_size": 151936}
    text |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16}
    if not vision:
        config = transformers.Qwen3Config(**text, rope_theta=1e6, tie_word_embeddings=True)
        return _without_logits(transformers.Qwen3ForCausalLM(config))
    text["rope_parameters"] = {"mrope_interleaved": True, "mrope_section": [4, 2, 2], "rope_theta": 5e6}
    tower = {"depth": 3, "hidden_size": 32, "intermediate_size": 48, "num_heads": 2, "out_hidden_size": TEXT_WIDTH}
    tower |= {"deepstack_visual_indexes": [0, 2], "num_position_embeddings": 25}
    config = transformers.Qwen3VLConfig(text_config=text, vision_config=tower, tie_word_embeddings=True)
    return _without_logits(transformers.Qwen3VLForConditionalGeneration(config))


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
    wan = diffusers.AutoencoderKLQwenImage(base_dim=8, num_res_blocks=1)
    if family == "krea2":
        denoiser = diffusers.Krea2Transformer2DModel(
            num_layers=3, attention_head_dim=32, num_attention_heads=4, num_key_value_heads=2, intermediate_size=96,
            text_hidden_dim=TEXT_WIDTH, text_num_attention_heads=2, text_num_key_value_heads=2,
            text_intermediate_size=64, axes_dims_rope=(8, 12, 12),
        )  # fmt: skip
        return denoiser, _encoder(36, True), wan, scheduler(use_dynamic_shifting=True, max_image_seq_len=6400)
    if family == "anima":
        denoiser = diffusers.CosmosTransformer3DModel(
            num_attention_heads=2, attention_head_dim=32, num_layers=3, text_embed_dim=64, adaln_lora_dim=32,
            rope_scale=(1.0, 4.0, 4.0), extra_pos_embed_type=None,
        )  # fmt: skip
        adapter = diffusers.AnimaTextConditioner(TEXT_WIDTH, 64, 64, num_layers=2, num_attention_heads=2)
        return denoiser, _encoder(3, False).model, wan, adapter, scheduler(shift=3.0)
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
        names = ("transformer", "text_encoder", "vae", "text_conditioner")
        return dict(zip(names, map(filled, networks), strict=False), scheduler=scheduler)


def write_folder(folder, family):
    for name, part in parts(family).items():
        part.save_pretrained(Path(folder, name))
    name = {"klein": "Flux2Klein", "z-image": "ZImage", "qwen-image": "QwenImage21", "krea2": "Krea2"}
    name = name.get(family, "AnimaModular" if family == "anima" else "Flux3Modular")
    Path(folder, "model_index.json").write_text(json.dumps({"_class_name": f"{name}Pipeline", "is_distilled": True}))
    return Path(folder)


def state(family, part):
    """Anima's denoiser comes with its adapter, as in a single file."""
    tensors = parts(family)[part].state_dict()
    if (family, part) == ("anima", "transformer"):
        tensors |= parts(family)["text_conditioner"].state_dict(prefix="llm_adapter.")
    return {name: value.half().numpy() for name, value in tensors.items() if "lm_head" not in name}


_MAKERS_NAMES = {
    "krea2": {
        r"^img_in": "first", r"time_embed\.linear_1": "tmlp.0", r"time_embed\.linear_2": "tmlp.2",
        r"time_mod_proj": "tproj.1", r"txt_in\.norm\.weight": "txtmlp.0.scale", r"txt_in\.linear_1": "txtmlp.1",
        r"txt_in\.linear_2": "txtmlp.3", r"text_fusion": "txtfusion", r"transformer_blocks": "blocks",
        r"final_layer\.scale_shift_table": "last.modulation.lin", r"final_layer\.norm\.weight": "last.norm.scale",
        r"final_layer": "last", r"scale_shift_table": "mod.lin", r"to_out\.0": "wo", r"to_gate": "gate",
        r"to_([qkv])": r"w\1", r"norm_([qk])\.weight": r"qknorm.\1norm.scale", r"\.ff\.": ".mlp.",
        r"norm1\.weight": "prenorm.scale", r"norm2\.weight": "postnorm.scale",
    },
    "anima": {
        r"time_embed\.t_embedder": "t_embedder.1", r"time_embed\.norm": "t_embedding_norm",
        r"patch_embed\.proj": "x_embedder.proj.1", r"norm_out\.linear_": "final_layer.adaln_modulation.",
        r"^proj_out": "final_layer.linear", r"transformer_blocks": "blocks", r"attn1": "self_attn",
        r"attn2": "cross_attn", r"norm1\.linear_": "adaln_modulation_self_attn.",
        r"norm2\.linear_": "adaln_modulation_cross_attn.", r"norm3\.linear_": "adaln_modulation_mlp.",
        r"to_out\.0": "output_proj", r"to_([qkv])": r"\1_proj", r"norm_([qk])\.": r"\1_norm.",
        r"ff\.net\.0\.proj": "mlp.layer1", r"ff\.net\.2": "mlp.layer2", r"^": "net.",
    },
    "vae": {
        r"\.norm1\.": ".residual.0.", r"\.conv1\.": ".residual.2.", r"\.norm2\.": ".residual.3.",
        r"\.conv2\.": ".residual.6.", r"conv_shortcut": "shortcut", r"conv_in": "conv1", r"norm_out": "head.0",
        r"conv_out": "head.2", r"^quant_conv": "conv1", r"^post_quant_conv": "conv2", r"down_blocks": "downsamples",
        r"mid_block\.attentions\.0": "middle.1", r"mid_block\.resnets\.(\d)": lambda m: f"middle.{2 * int(m[1])}",
        r"up_blocks\.(\d)\.resnets\.(\d)": lambda m: f"upsamples.{3 * int(m[1]) + int(m[2])}",
        r"up_blocks\.(\d)\.upsamplers\.0": lambda m: f"upsamples.{3 * int(m[1]) + 2}",
    },
}  # fmt: skip


def makers_state(family, part):
    """The denoiser or the VAE of Krea 2 or Anima, as its single file has it."""
    tensors = {}
    for name, value in state(family, part).items():
        for pattern, replacement in _MAKERS_NAMES["vae" if part == "vae" else family].items():
            name = re.sub(pattern, replacement, name)
        tensors[name] = value.ravel() if name.endswith(".mod.lin") else value
    return tensors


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
    if family == "anima":
        pipeline = diffusers.AnimaAutoBlocks().init_pipeline()
        tokenizers = {"tokenizer": tokenizer(), "t5_tokenizer": t5_tokenizer()}
        pipeline.register_components(**made, **tokenizers, guider=diffusers.ClassifierFreeGuidance(guidance))
        pipeline.set_progress_bar_config(disable=True)
        return pipeline(**call, output="images")[0]
    if family == "krea2":
        pipeline = diffusers.Krea2Pipeline(**made, tokenizer=tokenizer(), is_distilled=guidance == 1)
        call["guidance_scale"] = guidance - 1
    elif family == "klein":
        pipeline = diffusers.Flux2KleinPipeline(**made, tokenizer=tokenizer(), is_distilled=guidance == 1)
        call["guidance_scale"] = guidance
    elif family == "z-image":
        kind = diffusers.ZImageImg2ImgPipeline if "strength" in call else diffusers.ZImagePipeline
        pipeline, call["guidance_scale"] = kind(**made, tokenizer=tokenizer()), guidance - 1
    else:
        pipeline, call["true_cfg_scale"] = diffusers.QwenImage21Pipeline(**made, processor=_Processor()), guidance
    pipeline.set_progress_bar_config(disable=True)
    return pipeline(**call).images[0]
