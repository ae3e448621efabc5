"""Whole pictures from small random models, against diffusers' own pipelines."""

import gzip
import json
from functools import cache
from importlib.resources import files

import diffusers
import pytest
import torch
import transformers
from diffusers.models.autoencoders.vae import DiagonalGaussianDistribution
from PIL import Image
from safetensors.numpy import load_file

from sdnet import Control, Options
from sdnet.families import load_model
from sdnet.vision.detectors import load_detector
from support import ip_adapters, small_models, unions
from support.onnx_faces import with_faces, write_yunet
from support.pixels import blotches, psnr

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")  # diffusers' own

PROMPT, NEGATIVE, WIDTH, HEIGHT, STEPS, SEED = "a lighthouse at dusk", "blurry", 96, 64, 4, 7
AGREES = 45
# A1111 keeps one step more than diffusers does, so these two mean the same: the last three of four steps.
STRENGTH, THEIR_STRENGTH = 0.6, 0.75


@cache
def tokenizer(padding="<|endoftext|>"):
    lines = gzip.decompress((files("sdnet") / "data/clip/merges.txt.gz").read_bytes()).decode().splitlines()
    merges = [tuple(line.split()) for line in lines if not line.startswith("#version")]
    printable = [*range(33, 127), *range(161, 173), *range(174, 256)]
    letters = [chr(b) for b in printable] + [chr(256 + i) for i in range(256 - len(printable))]
    names = [*letters, *(c + "</w>" for c in letters), *map("".join, merges), "<|startoftext|>", "<|endoftext|>"]
    vocabulary = {name: token for token, name in enumerate(names)}
    return transformers.CLIPTokenizer(vocab=vocabulary, merges=merges, pad_token=padding, model_max_length=77)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("models")


@pytest.fixture(scope="module")
def model(folder):
    @cache
    def written(family="sd1", inpainting=False, prediction="epsilon"):
        path = folder / f"{family}-{inpainting}-{prediction}"
        return small_models.write_model(path, family, inpainting=inpainting, prediction=prediction)

    return written


@pytest.fixture(autouse=True)
def mean_latents(monkeypatch):
    """sdnet takes the encoder's mean, where diffusers draws around it."""
    monkeypatch.setattr(DiagonalGaussianDistribution, "sample", lambda self, generator=None: self.mode())
    torch.set_num_threads(1)


@pytest.fixture(scope="module")
def ours(pipeline):
    base = {"prompt": PROMPT, "negative_prompt": NEGATIVE, "width": WIDTH, "height": HEIGHT, "steps": STEPS}
    base |= {"seed": SEED, "type": "f32", "place": "desk"}
    return lambda path, **changes: pipeline.generate(Options(model=path, **base | changes)).image


def theirs(kind, path, parts=(), scheduler=None, edit=None, **call):
    def load(source, part):
        return source.from_pretrained(path / part).float()

    settings = diffusers.EulerDiscreteScheduler.load_config(path / "scheduler")
    scheduler, changes = scheduler or (diffusers.EulerDiscreteScheduler, {"use_karras_sigmas": True})
    made = {
        "unet": load(diffusers.UNet2DConditionModel, "unet"),
        "vae": load(diffusers.AutoencoderKL, "vae"),
        "text_encoder": load(transformers.CLIPTextModel, "text_encoder"),
        "tokenizer": tokenizer(),
        "scheduler": scheduler.from_config(settings, **changes),
    }
    if "XL" in kind:
        made["text_encoder_2"] = load(transformers.CLIPTextModelWithProjection, "text_encoder_2")
        made |= {"tokenizer_2": tokenizer("!"), "add_watermarker": False}
    else:
        made |= {"safety_checker": None, "feature_extractor": None, "requires_safety_checker": False}
    pipeline = getattr(diffusers, f"StableDiffusion{kind}Pipeline")(**made | dict(parts))
    pipeline.set_progress_bar_config(disable=True)
    if edit:
        edit(pipeline)
    defaults = {"prompt": PROMPT, "negative_prompt": NEGATIVE, "num_inference_steps": STEPS, "guidance_scale": 7}
    defaults |= {} if kind == "Img2Img" else {"width": WIDTH, "height": HEIGHT}
    return pipeline(**defaults | {"generator": torch.Generator().manual_seed(SEED)} | call).images[0]


def box_mask():
    mask = Image.new("L", (WIDTH, HEIGHT))
    mask.paste(255, (16, 8, 72, 56))
    return mask


@pytest.mark.parametrize("place", ["desk", "phone", "unet=desk+phone,clip=phone,vae=desk"])
def test_text_to_picture(ours, model, place):
    expected = theirs("", model())
    assert psnr(ours(model(), place=place), expected) >= AGREES
    assert psnr(ours(model(), prompt="a boat"), expected) < AGREES - 10


def test_guidance_of_one_and_clip_skip(ours, model):
    def drop_last_layer(pipeline):
        next(module for module in pipeline.text_encoder.modules() if hasattr(module, "layers")).layers.pop(-1)

    expected = theirs("", model(), edit=drop_last_layer, guidance_scale=1)
    assert psnr(ours(model(), cfg_scale=1, clip_skip=2), expected) >= AGREES


def test_a_sampler_that_adds_noise(ours, model):
    expected = theirs("", model(), scheduler=(diffusers.EulerAncestralDiscreteScheduler, {}))
    assert psnr(ours(model(), sampling_method="Euler a"), expected) >= AGREES


def test_the_lcm_preset(ours, model):
    expected = theirs("", model(), scheduler=(diffusers.LCMScheduler, {}), guidance_scale=1)
    assert psnr(ours(model(), preset="lcm"), expected) >= AGREES


def test_a_distilled_lcm_is_told_its_guidance(ours, tmp_path):
    path = small_models.write_model(tmp_path / "LCM_Dreamshaper_v7")
    weights, config = path / "unet/diffusion_pytorch_model.safetensors", path / "unet/config.json"
    small_models.save(
        weights, load_file(weights) | {"time_embedding.cond_proj.weight": small_models.draw("", (32, 16))}
    )
    config.write_text(json.dumps(json.loads(config.read_text()) | {"time_cond_proj_dim": 16}))
    expected = theirs("", path, scheduler=(diffusers.LCMScheduler, {}), guidance_scale=8)
    assert psnr(ours(path), expected) >= AGREES
    assert psnr(ours(path, cfg_scale=2), expected) < AGREES


def test_sd2_with_v_prediction(ours, model):
    path = model("sd2", prediction="v_prediction")
    assert psnr(ours(path), theirs("", path, {"tokenizer": tokenizer("!")})) >= AGREES


def test_picture_to_picture(ours, model):
    expected = theirs("Img2Img", model(), image=blotches(0), strength=THEIR_STRENGTH)
    assert psnr(ours(model(), init_img=blotches(0), strength=STRENGTH), expected) >= AGREES


@pytest.mark.parametrize(("inpainting", "strengths"), [(False, (0.6, 0.75)), (True, (0.6, 0.75)), (True, (None, 1.0))])
def test_inpainting(ours, model, inpainting, strengths):
    path, start, mask = model(inpainting=inpainting), blotches(0), box_mask()
    expected = theirs("Inpaint", path, image=start, mask_image=mask, strength=strengths[1])
    drawn = ours(path, init_img=start, mask=mask, strength=strengths[0])
    assert psnr(drawn, Image.composite(expected, start, mask)) >= AGREES


def test_an_inpainting_model_draws_from_text_alone(ours, model):
    path, white = model(inpainting=True), Image.new("L", (WIDTH, HEIGHT), 255)
    assert psnr(ours(path), theirs("Inpaint", path, image=blotches(0), mask_image=white)) >= AGREES


@pytest.mark.parametrize("place", ["desk", "desk,controlnet2=phone"])
def test_two_controlnets_with_ranges(ours, model, folder, place):
    paths = [small_models.write_controlnet(folder / f"control{seed}-{place}", seed=seed) for seed in (1, 2)]
    expected = theirs(
        "ControlNet",
        model(),
        {"controlnet": [diffusers.ControlNetModel.from_pretrained(path).float() for path in paths]},
        image=[blotches(1), blotches(2)],
        controlnet_conditioning_scale=[0.8, 1.3],
        control_guidance_start=[0.0, 0.25],
        control_guidance_end=[0.6, 1.0],
    )
    controls = Control(paths[0], blotches(1), 0.8, end=0.6), Control(paths[1], blotches(2), 1.3, start=0.25)
    assert psnr(ours(model(), controls=controls, place=place), expected) >= AGREES
    assert psnr(ours(model()), expected) < AGREES - 10


@pytest.mark.parametrize("negative", [NEGATIVE, None])
def test_sdxl(ours, model, negative):
    expected = theirs("XL", model("sdxl"), negative_prompt=negative)
    assert psnr(ours(model("sdxl"), negative_prompt=negative or ""), expected) >= AGREES


def test_sdxl_with_a_controlnet(ours, model, folder):
    path = small_models.write_controlnet(folder / "control-xl", "sdxl")
    parts = {"controlnet": diffusers.ControlNetModel.from_pretrained(path).float()}
    expected = theirs("XLControlNet", model("sdxl"), parts, image=blotches(1))
    assert psnr(ours(model("sdxl"), controls=[Control(path, blotches(1))]), expected) >= AGREES


@pytest.fixture(scope="module")
def xinsir(folder):
    return unions.write_sdxl_unions(folder / "controlnet-union-sdxl-1.0")


@pytest.mark.parametrize(("slots", "kind", "slot"), [(6, "depth", 1), (8, "tile", 6)])
def test_sdxl_with_a_union_controlnet(ours, model, xinsir, slots, kind, slot):
    path, network = xinsir[slots]
    call = {"control_image": [blotches(1)], "control_mode": [slot]}
    expected = theirs("XLControlNetUnion", model("sdxl"), {"controlnet": network}, **call)

    def drawn(kind, **changes):
        return ours(model("sdxl"), controls=[Control(path, blotches(1), type=kind, preprocess="none")], **changes)

    here, apart = (psnr(drawn(kind, place=place), expected) for place in ("desk", "desk,controlnet=phone"))
    other, without = psnr(drawn("normal"), expected), psnr(ours(model("sdxl")), expected)
    print(f"torch {here:.1f} dB, on OpenCL {apart:.1f}, another type {other:.1f}, no ControlNet {without:.1f}")
    assert min(here, apart) >= AGREES and max(other, without) < AGREES - 10


def test_one_union_controlnet_with_two_types(ours, model, xinsir):
    path, network = xinsir[8]
    call = {"control_image": [blotches(1), blotches(2)], "control_mode": [0, 3]}
    call |= {"controlnet_conditioning_scale": [0.8, 0.5], "control_guidance_end": [1.0, 0.5]}
    both = diffusers.models.MultiControlNetUnionModel([network, network])
    expected = theirs("XLControlNetUnion", model("sdxl"), {"controlnet": both}, **call)
    pose = Control(path, blotches(1), 0.8, type="pose", preprocess="none")
    lineart = Control(path, blotches(2), 0.5, end=0.5, type="lineart", preprocess="none")
    assert psnr(ours(model("sdxl"), controls=[pose, lineart]), expected) >= AGREES


def test_taesd(ours, model, folder):
    path = small_models.write_taesd(folder / "taesd")
    expected = theirs("", model(), {"vae": diffusers.AutoencoderTiny.from_pretrained(path).float()})
    assert psnr(ours(model(), taesd=path), expected) >= AGREES


def test_hires_fix_is_a_second_pass_over_the_enlarged_latent(ours, model):
    first = theirs("", model(), output_type="latent")
    enlarged = torch.nn.functional.interpolate(first[None], scale_factor=2, mode="bilinear")
    expected = theirs("Img2Img", model(), image=enlarged, strength=0.5, num_inference_steps=6)
    assert psnr(ours(model(), hires=True, hires_steps=3, hires_denoising_strength=0.5), expected) >= AGREES


def test_a_textual_inversion(ours, model, folder):
    path = small_models.write_embedding(folder / "inversions/mystyle.safetensors", load_model(model()))
    prompt = "a lighthouse, mystyle"

    def load(pipeline):
        pipeline.tokenizer = tokenizer.__wrapped__()
        pipeline.load_textual_inversion(str(path), token="mystyle")

    expected = theirs("", model(), edit=load, prompt=prompt)
    assert psnr(ours(model(), prompt=prompt, embd_dir=path.parent), expected) >= AGREES


def test_separate_files_and_a_quantised_unet(ours, pipeline, model, folder):
    path = model("sdxl")
    parts = {"diffusion_model": "unet", "clip_l": "text_encoder", "clip_g": "text_encoder_2", "vae": "vae"}
    separate = {option: path / part for option, part in parts.items()}
    whole = ours(path)
    assert psnr(ours(Options().model, **separate), whole) >= AGREES
    assert 25 < psnr(ours(path, type="q8_0"), whole) < 60


@pytest.fixture(scope="module")
def adapted(folder):
    """For an IP-Adapter: sdnet's options, and the arguments of `theirs`."""
    encoder = ip_adapters.write_encoder(folder / "image_encoder")

    def both(family, plus, pictures, strength=1.0):
        path = ip_adapters.write_adapter(folder / f"adapter-{family}-{plus}.safetensors", family, plus)

        def load(pipeline):
            pipeline.register_modules(
                image_encoder=transformers.CLIPVisionModelWithProjection.from_pretrained(encoder).float(),
                feature_extractor=ip_adapters.their_processor(),
            )
            pipeline.load_ip_adapter(str(folder), "", path.name, image_encoder_folder=None)
            pipeline.set_ip_adapter_scale(strength)

        options = {"ip_adapter": path, "ip_adapter_image": pictures, "ip_adapter_strength": strength}
        return options, {"edit": load, "ip_adapter_image": [pictures]}

    return both


@pytest.mark.parametrize("plus", [False, True])
@pytest.mark.parametrize(("family", "kind"), [("sd1", ""), ("sdxl", "XL")])
def test_an_ip_adapter(ours, model, adapted, family, kind, plus):
    options, call = adapted(family, plus, [blotches(3)])
    expected = theirs(kind, model(family), **call)
    torch_db, opencl_db = (psnr(ours(model(family), place=place, **options), expected) for place in ("desk", "phone"))
    other = psnr(ours(model(family), **options | {"ip_adapter_image": [blotches(4)]}), expected)
    without = psnr(ours(model(family)), expected)
    print(f"torch {torch_db:.1f} dB, OpenCL {opencl_db:.1f}, another picture {other:.1f}, no adapter {without:.1f}")
    assert min(torch_db, opencl_db) >= AGREES and max(other, without) < AGREES - 10


@pytest.mark.parametrize(("plus", "guidance"), [(False, 7), (True, 7), (True, 1)])
def test_an_ip_adapter_with_several_pictures_and_a_strength(ours, model, adapted, plus, guidance):
    options, call = adapted("sd1", plus, [blotches(3), blotches(4, (50, 120)), blotches(5)], 0.6)
    expected = theirs("", model(), guidance_scale=guidance, **call)
    assert psnr(ours(model(), cfg_scale=guidance, **options), expected) >= AGREES


def test_an_ip_adapter_with_a_controlnet_and_a_lora(ours, model, adapted, folder):
    control = small_models.write_controlnet(folder / "control-adapted")
    lora = small_models.write_lora(folder / "lora.safetensors", load_model(model()))
    options, call = adapted("sd1", True, [blotches(3)])

    def load(pipeline):
        call["edit"](pipeline)
        pipeline.load_lora_weights(str(folder), weight_name=lora.name)

    parts = {"controlnet": diffusers.ControlNetModel.from_pretrained(control).float()}
    expected = theirs("ControlNet", model(), parts, image=blotches(1), **call | {"edit": load})
    options |= {"controls": [Control(control, blotches(1))], "lora": [lora]}
    for place in ("desk", "desk,unet=desk+phone,controlnet=phone"):
        assert psnr(ours(model(), place=place, **options), expected) >= AGREES


@pytest.fixture(scope="module")
def faces(folder):
    """For FaceID: sdnet's options, two photos, and a function that gives a photo's identity and crop as theirs."""
    yunet, arcface = write_yunet(folder / "yunet.onnx"), ip_adapters.write_arcface(folder / "arcface.onnx")
    photos = [with_faces((160, 128), [(40, 30, 88, 78)]), with_faces((128, 160), [(50, 70, 82, 102)], seed=1)]

    def seen(photo, side):
        [face] = load_detector(yunet).detect(photo)
        crop = Image.fromarray(ip_adapters.their_crop(photo, face.landmarks, side))
        return ip_adapters.their_identity(arcface, photo, face.landmarks), crop

    encoder = ip_adapters.write_encoder(folder / "face/image_encoder")
    return {"face_detector": yunet, "face_encoder": arcface, "clip_vision": encoder}, photos, seen


def theirs_with_embeddings(kind, path, encoder, adapters, strengths):
    """`adapters` has each file with the arguments of `their_embeddings`."""
    embeddings = []

    def load(pipeline):
        pipeline.register_modules(
            image_encoder=transformers.CLIPVisionModelWithProjection.from_pretrained(encoder).float(),
            feature_extractor=ip_adapters.their_processor(),
        )
        files = [ip_adapters.nested(file) for file in adapters]
        pipeline.load_ip_adapter(files, "", [""] * len(files), image_encoder_folder=None)
        pipeline.set_ip_adapter_scale(strengths)
        for index, arguments in enumerate(adapters.values()):
            embeddings.append(ip_adapters.their_embeddings(pipeline, index, **arguments))

    return theirs(kind, path, edit=load, ip_adapter_image_embeds=embeddings)


@pytest.mark.parametrize("plus", [False, True])
@pytest.mark.parametrize(("family", "kind", "side"), [("sd1", "", 224), ("sdxl", "XL", 256)])
def test_faceid(ours, model, faces, tmp_path, family, kind, side, plus):
    options, (photo, _), seen = faces
    path = ip_adapters.write_faceid(tmp_path / "faceid.safetensors", family, plus)
    torch.save(ip_adapters.nested(path), tmp_path / "faceid.bin")
    identity, crop = seen(photo, side)
    drawn = ours(model(family), ip_adapter=tmp_path / "faceid.bin", ip_adapter_image=[photo], **options)

    def agreement(file=path, **changes):
        arguments = {"identities": [identity], "pictures": [crop] * plus} | changes
        return psnr(drawn, theirs_with_embeddings(kind, model(family), options["clip_vision"], {file: arguments}, 1.0))

    wrong = {
        "no LoRA": agreement(ip_adapters.write_faceid(tmp_path / "bare.safetensors", family, plus, rank=0)),
        "another identity": agreement(identities=[identity[::-1]]),
    }
    if plus:
        wrong |= {"no shortcut": agreement(shortcut=False), "another crop": agreement(pictures=[blotches(3)])}
    right = agreement()
    print(f"{right:.1f} dB;", ", ".join(f"{name} {decibels:.1f}" for name, decibels in wrong.items()))
    assert right >= AGREES and max(wrong.values()) < AGREES - 10


@pytest.mark.parametrize(("name", "sizes"), [("faceid-plus_sd15", {}), ("portrait", {"rank": 0, "tokens": 16})])
def test_the_first_faceid_plus_and_portrait_with_two_photos(ours, model, faces, tmp_path, name, sizes):
    options, photos, seen = faces
    plus = "plus" in name
    path = ip_adapters.write_faceid(tmp_path / f"{name}.safetensors", plus=plus, **sizes)
    identities, crops = zip(*(seen(photo, 224) for photo in photos), strict=True)
    arguments = {"identities": identities, "pictures": crops * plus, "shortcut": False}
    expected = theirs_with_embeddings("", model(), options["clip_vision"], {path: arguments}, 1.0)
    decibels = psnr(ours(model(), ip_adapter=path, ip_adapter_image=photos, **options), expected)
    print(f"{decibels:.1f} dB")
    assert decibels >= AGREES


@pytest.mark.parametrize(("family", "kind", "side", "place"), [("sd1", "", 224, "phone"), ("sdxl", "XL", 256, "desk")])
def test_faceid_and_another_adapter_together(ours, model, faces, tmp_path, family, kind, side, place):
    options, (photo, _), seen = faces
    faceid = ip_adapters.write_faceid(tmp_path / "faceid.safetensors", family, plus=True)
    base = ip_adapters.write_adapter(tmp_path / "base.safetensors", family, seed=1)
    identity, crop = seen(photo, side)
    styles = [blotches(3), blotches(4)]
    adapters = {base: {"pictures": styles}, faceid: {"identities": [identity], "pictures": [crop]}}
    expected = theirs_with_embeddings(kind, model(family), options["clip_vision"], adapters, [0.5, 0.9])
    options = options | {"ip_adapter": [*adapters], "ip_adapter_image": [*styles, photo], "ip_adapter_counts": [2, 1]}
    right, swapped = (
        psnr(ours(model(family), place=place, ip_adapter_strength=strengths, **options), expected)
        for strengths in ([0.5, 0.9], [0.9, 0.5])
    )
    print(f"{right:.1f} dB; with the strengths swapped {swapped:.1f}")
    assert right >= AGREES and swapped < AGREES - 10


def test_an_ip_adapter_in_inpainting_and_in_both_passes_of_hires_fix(ours, model, adapted):
    (options, call), start, mask = adapted("sd1", False, [blotches(3)]), blotches(0), box_mask()
    expected = theirs("Inpaint", model(inpainting=True), image=start, mask_image=mask, **call)
    drawn = ours(model(inpainting=True), init_img=start, mask=mask, **options)
    assert psnr(drawn, Image.composite(expected, start, mask)) >= AGREES

    first = theirs("", model(), output_type="latent", **call)
    enlarged = torch.nn.functional.interpolate(first[None], scale_factor=2, mode="bilinear")
    expected = theirs("Img2Img", model(), image=enlarged, strength=0.5, num_inference_steps=6, **call)
    assert psnr(ours(model(), hires=True, hires_steps=3, hires_denoising_strength=0.5, **options), expected) >= AGREES
