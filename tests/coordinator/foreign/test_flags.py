"""stable-diffusion.cpp's flags, and the lines of A1111's job files."""

import argparse
import logging
import shlex

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sdnet import Lora, Options, SdnetError
from sdnet.cli import flags, generate
from sdnet.farm.jobfile import BadRow, read_jobs
from sdnet.foreign import job_lines

# All that it has or once had (97d2990), by what follows the flag.
SD_CPP = {
    "": "stream-layers eager-load auto-fit force-sdxl-vae-conv-scale offload-to-cpu mmap control-net-cpu clip-on-cpu "
    "vae-on-cpu fa diffusion-fa diffusion-conv-direct vae-conv-direct list-devices increase-ref-index circular "
    "disable-auto-resize-ref-image circularx circulary disable-image-metadata vae-tiling temporal-tiling hires "
    "convert-name color preview-noisy metadata-raw metadata-brief metadata-all normalize-input qwen-image-zero-cond-t "
    "chroma-disable-dit-mask chroma-enable-t5-mask chroma-use-t5-mask",
    "x": "model clip_l clip_g clip_vision t5xxl llm llm_vision qwen2vl qwen2vl_vision diffusion-model vae vae-format "
    "high-noise-diffusion-model uncond-diffusion-model embeddings-connectors audio-vae taesd tae control-net imat-in "
    "ip-adapter motion-module embd-dir lora-model-dir hires-upscalers-dir tensor-type-rules model-args photo-maker "
    "pulid-weights upscale-model backend params-backend split-mode rpc-servers lora-apply-mode prompt negative-prompt "
    "ad-model ad-prompt ad-negative-prompt extra-ad-args init-img end-img mask control-image ip-adapter-image image "
    "control-video pm-id-images-dir pm-id-embed-path pulid-id-embedding hires-upscaler extra-sample-args imat-out "
    "extra-tiling-args ref-image-args sampling-method scheduler schedule high-noise-sampling-method ref-image "
    "high-noise-scheduler skip-layers high-noise-skip-layers ref-video ref-video-audio ref-audio cache-mode easycache "
    "cache-option cache-preset scm-mask scm-policy vae-tile-size vae-relative-tile-size prompt-file metadata-format "
    "negative-prompt-file stacked-id-embd-dir input-id-images-dir output preview-path",
    "3": "steps high-noise-steps clip-skip batch-count qwen-image-layers video-frames fps timestep-shift seed threads "
    "upscale-repeats hires-steps cfg-scale img-cfg-scale guidance slg-scale eta flow-shift hires-scale max-vram "
    "high-noise-cfg-scale high-noise-img-cfg-scale high-noise-guidance high-noise-slg-scale high-noise-eta "
    "pm-style-strength pulid-id-weight ip-adapter-strength vace-strength preview-interval output-begin-idx "
    "chroma-t5-mask-pad style-ratio",
    "0.5": "skip-layer-start skip-layer-end high-noise-skip-layer-start high-noise-skip-layer-end strength "
    "control-strength moe-boundary vae-tile-overlap hires-denoising-strength",
    "128": "height width upscale-tile-size hires-width hires-height hires-upscale-tile-size",
    "9,3,0": "sigmas hires-sigmas",
    "cuda": "rng sampler-rng",
    "q8_0": "type",
    "v": "prediction",
    "proj": "preview",
    "upscale": "mode",
}
# What places weights or sizes buffers there. sdnet does that by itself, and says so with -v.
TUNING = "stream-layers eager-load auto-fit force-sdxl-vae-conv-scale offload-to-cpu mmap color params-backend "
TUNING += "split-mode lora-apply-mode guidance hires-upscale-tile-size"


def parsed(line):
    parser = argparse.ArgumentParser(allow_abbrev=False)
    generate.add_arguments(parser)
    args = parser.parse_args(shlex.split(line))
    return flags.read_options(args), {name: each for name, each in vars(args).items() if name != "given"}


@pytest.mark.parametrize(
    ("flag", "value"), [(flag, value) for value, names in SD_CPP.items() for flag in names.split()]
)
def test_a_known_flag_is_followed_or_reported(flag, value, caplog):
    caplog.set_level(logging.DEBUG if flag in TUNING.split() else logging.WARNING, "sdnet")
    beside = "--control-net demo --control-image a.png" * (flag == "control-strength")
    try:
        assert parsed(f"{beside} --{flag} {value}") != parsed(beside) or f"--{flag} has no effect" in caplog.text
    except SdnetError as refusal:
        assert f"--{flag}" in str(refusal)


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        (
            "--sampler euler_a --cfg 3 --negative fog",
            {"sampling_method": "euler_a", "cfg_scale": 3, "negative_prompt": "fog"},
        ),
        ("--sigmas '[14.61, 7.8, 0.0]' --sampler-rng cuda", {"sigmas": (14.61, 7.8, 0), "sampler_rng": "cuda"}),
        ("--video-frames 1 --slg-scale 0 --timestep-shift 0", {}),
        ("--taesd small.safetensors --taesd-preview-only", {}),
        ("--backend all=cuda0,te=cpu", {"place": "cuda:0,te=cpu"}),
        ("--lora a:b.safetensors:0.5:te=0", {"lora": Lora("a:b.safetensors", 0.5, 0)}),
    ],
)
def test_what_a_line_means(line, expected, caplog):
    assert parsed(line)[0] == Options(**expected) and not caplog.text


def test_a_back_end_that_sdnet_lacks_is_left_to_the_planner(caplog):
    assert parsed("--backend te=cpu,diffusion=vulkan0")[0].place == "te=cpu,diffusion=auto" and "vulkan0" in caplog.text


@pytest.mark.parametrize(
    ("line", "feature"),
    [
        ("-M vid_gen --t5xxl umt5.gguf", "video"),
        ("-M convert -m a.ckpt --type q8_0", "converting"),
        ("--diffusion-model flux1.gguf --t5xxl t5.gguf", "FLUX.1"),
        ("--photo-maker a.safetensors", "PhotoMaker"),
    ],
)
def test_a_refusal_names_what_sdnet_lacks(line, feature):
    with pytest.raises(SdnetError, match=f"{feature}.* which sdnet lacks"):
        parsed(line)


def job(tmp_path, line):
    (tmp_path / "jobs.txt").write_text(line)
    [row] = read_jobs(tmp_path / "jobs.txt", Options())
    return row if isinstance(row, BadRow) else row.options


A1111 = {
    **{"sd_model": "dreamy", "prompt": "a dog", "negative_prompt": "fog", "styles": "anime", "seed": 1, "subseed": 1},
    **{"subseed_strength": 0.5, "seed_resize_from_h": 64, "seed_resize_from_w": 64, "sampler_index": 3, "n_iter": 2},
    **{"sampler_name": "Heun", "batch_size": 2, "steps": 3, "cfg_scale": 3, "width": 64, "height": 64},
    **{"restore_faces": "true", "tiling": "true"},
}


@pytest.mark.parametrize("key", A1111)
def test_a_known_key_of_a_job_line_is_followed_or_refused(tmp_path, key):
    row = job(tmp_path, f"--{key} '{A1111[key]}'" + " --prompt cat" * (key != "prompt"))
    assert key.partition("_")[0] in row.message if isinstance(row, BadRow) else row != Options(prompt="cat")


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        (
            "--prompt 'a red house' --sampler_name 'DPM++ 2M' --n_iter 2 --batch_size 3 --sd_model 'dream.ckpt [6ce0]'",
            {
                "prompt": "a red house",
                "sampler": "DPM++ 2M",
                "scheduler": "automatic",
                "batch_count": 6,
                "model": "dream.ckpt [6ce0]",
            },
        ),
        ("--prompt a --restore_faces false --do_not_save_grid true --outpath_samples out", {"prompt": "a"}),
        ("--prompt 'a dog's life' --negative_prompt='fog, rain'", {"prompt": "a dog's life", "negative": "fog, rain"}),
        ("--prompt the dogs' day in the '90s", {"prompt": "the dogs' day in the '90s"}),
        (r'--prompt "a \"big\" cat" --negative_prompt “a b”', {"prompt": 'a "big" cat', "negative": "a b"}),
        ("""--prompt 'a "big" cat'""", {"prompt": 'a "big" cat'}),
        (r'--prompt "a" --embd-dir "C:\e\"', {"prompt": "a", "embd_dir": "C:\\e\\"}),
    ],
)
def test_job_lines(tmp_path, line, expected):
    assert job(tmp_path, line) == Options.from_dict(expected)


@given(st.lists(st.text('ab "-=,', min_size=1, max_size=6), max_size=4))
def test_what_a_shell_would_quote_comes_back(words):
    assert job_lines.words(" ".join(f"'{word}'" for word in words)) == words
