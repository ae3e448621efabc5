"""The fields and settings of the other tools' APIs."""

import base64

import pytest
from PIL import Image

from sdnet import Lora, Options, SdnetError
from sdnet.families.interface import Defaults
from sdnet.lookup.models_folder import ModelsFolder
from sdnet.pictures import encode_picture
from sdnet.server.schemas import Img2Img, Txt2Img
from sdnet.server.settings import Settings
from sdnet.server.translate import translate

WHITE, RED = (base64.b64encode(encode_picture(Image.new("RGB", (64, 64), each))).decode() for each in ("white", "red"))
UNIT = {"model": "demo", "image": RED}
# Each with a value at which it changes the picture in A1111, Forge or stable-diffusion.cpp.
FIELDS = {
    **{"prompt": "b", "negative_prompt": "b", "styles": ["a"], "seed": 2, "subseed_strength": 0.5, "batch_size": 2},
    **{"sampler_name": "Heun", "sampler_index": "Heun", "scheduler": "Karras", "n_iter": 2, "steps": 3, "eta": 0.5},
    **{"cfg_scale": 3, "width": 64, "height": 64, "restore_faces": True, "tiling": True, "ddim_discretize": "quad"},
    **{"s_min_uncond": 1, "s_churn": 1, "s_noise": 1.01, "refiner_checkpoint": "a", "disable_extra_networks": True},
    **{"firstpass_image": RED, "firstphase_width": 64, "firstphase_height": 64, "enable_hr": True, "clip_skip": 2},
    **{"infotext": "Steps: 3", "script_name": "Loopback", "lora": [{"path": "a"}], "extra_images": [RED]},
    **{"init_images": [RED], "mask": WHITE, "overlay_images": [RED], "made_up_by_an_extension": 1},
}
HIRES_FIELDS = {
    **{"hr_scale": 1.5, "hr_upscaler": "Lanczos", "hr_second_pass_steps": 3, "hr_steps": 3, "hr_resize_x": 256},
    **{"hr_resize_y": 256, "hr_checkpoint_name": "a", "hr_additional_modules": ["a"], "hr_sampler_name": "Heun"},
    **{"hr_scheduler": "Karras", "hr_prompt": "b", "hr_negative_prompt": "b", "hr_cfg": 2, "denoising_strength": 0.3},
}
INPAINT_FIELDS = {
    **{"denoising_strength": 0.3, "mask_blur": 9, "mask_blur_x": 9, "mask_blur_y": 9, "mask_round": False},
    **{"inpainting_fill": 2, "inpaint_full_res": False, "inpaint_full_res_padding": 9, "inpainting_mask_invert": 1},
    **{"initial_noise_multiplier": 1.05, "latent_mask": WHITE, "enable_hr": True},
}
SETTINGS = {
    **{"sd_model_checkpoint": "a", "sd_vae": "a", "forge_additional_modules": ["a"], "CLIP_stop_at_last_layers": 2},
    **{"randn_source": "NV", "eta_noise_seed_delta": 31337, "eta_ancestral": 0.5, "emphasis": "No norm", "rho": 5},
    **{"enable_emphasis": False, "enable_prompt_comments": False, "comma_padding_backtrack": 0, "sd_unet": "a"},
    **{"pad_cond_uncond": False, "pad_cond_uncond_v0": True, "sdxl_clip_l_skip": True, "sdxl_crop_top": 9},
    **{"face_restoration": True, "tiling": True, "sd_hypernetwork": "a", "sd_lora": "a", "upscaler_for_img2img": "a"},
    **{"sd_vae_encode_method": "TAESD", "sd_vae_decode_method": "TAESD", "inpainting_mask_weight": 0.5, "s_noise": 2},
    **{"initial_noise_multiplier": 0.9, "img2img_extra_noise": 0.1, "img2img_color_correction": True, "s_churn": 1},
    **{"img2img_fix_steps": True, "img2img_background_color": "#000000", "overlay_inpaint": False, "sigma_min": 0.1},
    **{"s_min_uncond": 1, "token_merging_ratio": 0.4, "token_merging_ratio_hr": 0.4, "fp8_storage": "Enable"},
    **{"use_old_emphasis_implementation": True, "use_old_karras_scheduler_sigmas": True, "use_old_scheduling": True},
    **{"no_dpmpp_sde_batch_determinism": True, "use_old_hires_fix_width_height": True, "skip_early_cond": 0.2},
    **{"hires_fix_use_firstpass_conds": True, "use_downcasted_alpha_bar": True, "enable_quantization": True},
    **{"always_discard_next_to_last_sigma": True, "sgm_noise_multiplier": True, "sigma_max": 9, "uni_pc_order": 2},
    **{"uni_pc_variant": "bh2", "uni_pc_skip_type": "logSNR", "uni_pc_lower_order_final": False},
    **{"sd_noise_schedule": "Zero Terminal SNR", "beta_dist_alpha": 1, "beta_dist_beta": 1, "k_sched_type": "karras"},
    **{"forge_try_reproduce": "ComfyUI", "forge_unet_storage_dtype": "bnb-nf4", "ddim_discretize": "quad"},
}
UNIT_FIELDS = {
    **{"weight": 0.5, "guidance_start": 0.2, "guidance_end": 0.8, "module": "canny", "control_mode": 1, "mask": WHITE},
    **{"enabled": False, "guessmode": True, "advanced_weighting": [1, 0], "effective_region_mask": WHITE},
    **{"batch_images": "folder", "loopback": True, "union_control_type": "OpenPose", "use_preview_as_input": True},
}


def with_unit(unit):
    return {"alwayson_scripts": {"controlnet": {"args": [UNIT | unit]}}}


def order(body, folder=None):
    settings = Settings(Options(model="demo"), ModelsFolder(folder))
    kind = Img2Img if body.pop("img2img", False) else Txt2Img
    return translate(kind.model_validate({"seed": 1, "subseed": 1} | body), settings, lambda _: Defaults(128, None))


INPAINT = {"img2img": True, "init_images": [RED], "mask": WHITE}
CASES = {
    **{key: ({}, {key: value}) for key, value in FIELDS.items()},
    **{f"hires {key}": ({"enable_hr": True}, {key: value}) for key, value in HIRES_FIELDS.items()},
    **{f"inpaint {key}": (INPAINT, {key: value}) for key, value in INPAINT_FIELDS.items()},
    **{f"setting {key}": ({}, {"override_settings": {key: value}}) for key, value in SETTINGS.items()},
    "canny processor_res": (with_unit({"module": "canny"}), with_unit({"module": "canny", "processor_res": 64})),
    **{f"unit {key}": (with_unit({}), with_unit({key: value})) for key, value in UNIT_FIELDS.items()},
}


@pytest.mark.parametrize("case", CASES)
def test_a_known_field_is_followed_or_reported(case, caplog):
    context, change = CASES[case]
    if "mask_blur" in case:  # which shows only on a mask with an edge
        edge = Image.new("L", (64, 64))
        edge.paste(255, (0, 0, 32, 64))
        context = context | {"mask": base64.b64encode(encode_picture(edge)).decode()}
    without = order(dict(context))
    assert not caplog.text
    try:
        assert order(context | change) != without or case.split()[-1] in caplog.text
    except SdnetError as refusal:
        assert str(refusal)


def test_the_idle_defaults_that_clients_send_are_ignored_in_silence(caplog):
    body = {"s_noise": 1.0, "s_tmax": 0, "s_min_uncond": 0, "firstphase_width": 0, "do_not_save_grid": True}
    body |= {"distilled_cfg_scale": 3.5, "infotext": "", "mask_blur": 4, "inpaint_full_res": True, "comments": {}}
    saving = {"samples_save": True, "outdir_samples": "out", "jpeg_quality": 80, "token_merging_ratio": 0}
    assert order(body | {"override_settings": saving}) == order({}) and not caplog.text


def test_clip_skip_loras_and_the_noise_delta_are_applied(tmp_path):
    (tmp_path / "Lora").mkdir()
    (tmp_path / "Lora/ink.safetensors").touch()
    body = {"clip_skip": 2, "lora": [{"path": "ink.safetensors", "multiplier": 0.5, "is_high_noise": False}]}
    options = order(body | {"override_settings": {"eta_noise_seed_delta": 31337}}, tmp_path)
    assert (options.clip_skip, options.eta_noise_seed_delta) == (2, 31337)
    assert options.lora == (Lora(tmp_path / "Lora/ink.safetensors", 0.5),)
    with pytest.raises(SdnetError, match="there is no LoRA"):
        order({"lora": [{"path": str(tmp_path / "Lora/ink.safetensors")}]}, tmp_path)


def test_a1111s_names_mean_what_they_mean_there(caplog):
    assert order({"sampler_name": "DPM2 a"}).discard_penultimate_sigma
    assert order({"sampler_name": "DDIM", "override_settings": {"eta_ddim": 0.4, "eta_ancestral": 1}}).eta == 0.4
    order({"sampler_name": "Euler", "scheduler": "Beta"})
    assert "own spacing of the schedule Beta" in caplog.text
