"""The API fields and settings of A1111, Forge and stable-diffusion.cpp that the server's schemas do not list."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

from sdnet.foreign.fields import HARMLESS, READ, Rule, Translation, unless

# In each table, any other key is reported in a warning, unless its value says that it is off.
FIELDS: dict[str, Rule] = {
    **dict.fromkeys(("do_not_save_samples", "do_not_save_grid", "outpath_samples", "outpath_grids"), HARMLESS),
    **dict.fromkeys(("force_task_id", "comments", "prompt_for_display", "extra_generation_params"), HARMLESS),
    **dict.fromkeys(("include_init_images", "do_not_reload_embeddings", "seed_enable_extras"), HARMLESS),
    # These adjust something that is refused if it is on, or a kind of model that sdnet does not support.
    **dict.fromkeys(("s_tmin", "s_tmax", "distilled_cfg_scale", "hr_distilled_cfg", "image_cfg_scale"), HARMLESS),
    **dict.fromkeys(("s_noise", "mask_round"), unless(1)),
    "ddim_discretize": unless("uniform"),
    "hr_additional_modules": unless([], ["Use same choices"]),
}
UNIT_FIELDS: dict[str, Rule] = {
    **dict.fromkeys(("lowvram", "low_vram"), HARMLESS),
    **dict.fromkeys(("is_ui", "input_mode", "output_dir", "generated_image", "pulid_mode"), HARMLESS),
    **dict.fromkeys(("inpaint_crop_input_image", "guidance"), unless(1)),
}
SETTINGS: dict[str, Rule] = {
    "eta_noise_seed_delta": "eta-noise-seed-delta",
    "emphasis": "emphasis",
    "pad_cond_uncond": "pad-prompts",
    "sgm_noise_multiplier": "sgm-noise-multiplier",
    **dict.fromkeys(("sd_model_checkpoint", "sd_vae", "forge_additional_modules", "CLIP_stop_at_last_layers"), READ),
    **dict.fromkeys(("randn_source", "always_discard_next_to_last_sigma", "use_old_scheduling"), READ),
    **dict.fromkeys(("enable_prompt_comments", "enable_emphasis", "enable_batch_seeds", "overlay_inpaint"), unless(1)),
    **dict.fromkeys(("s_noise", "initial_noise_multiplier", "inpainting_mask_weight", "eta_ancestral"), unless(1)),
    **dict.fromkeys(("uni_pc_lower_order_final", "extra_networks_default_multiplier"), unless(1)),
    **dict.fromkeys(("beta_dist_alpha", "beta_dist_beta"), unless(0.6)),
    **dict.fromkeys(("sd_vae_encode_method", "sd_vae_decode_method"), unless("Full")),
    **dict.fromkeys(("sd_unet", "forge_unet_storage_dtype", "k_sched_type"), unless("Automatic")),
    "comma_padding_backtrack": unless(20),
    "ddim_discretize": unless("uniform"),
    "fp8_storage": unless("Disable"),
    "sd_noise_schedule": unless("Default"),
    "img2img_background_color": unless("#ffffff"),
    "uni_pc_variant": unless("bh1"),
    "uni_pc_skip_type": unless("time_uniform"),
    "uni_pc_order": unless(3),
}
# Settings with these prefixes concern files, pages, memory or speed, or adjust something that is reported if it is on.
_HARMLESS_SETTINGS = re.compile(
    "samples_|save_|grid_|outdir_|directories_|jpeg_|webp_|export_|img_|target_side|enable_pnginfo|temp_dir|clean_temp"
    "|use_original_name|use_upscaler_name|use_save_to|n_rows|font|notification_|return_|add_|show_|live_preview|ui_|js_"
    "|hide_|hidden_|gradio_|keyedit_|quick|localization|send_|infotext_|disable_|disabled_|extra_networks_|interrogate_"
    "|deepbooru_|training_|dataset_|postprocessing_|api_|profiling_|memmon_|multiple_tqdm|print_|list_hidden|auto_"
    "|textual_inversion_|lora_|sd_checkpoint|sd_vae_(checkpoint|overrides|as_default)|forge_(inference|async|pin|preset)"
    "|cross_attention|upcast_attn|batch_cond|persistent_cond|cache_fp16|s_tm|s_min_uncond_all|face_restoration_"
    "|code_former|sdxl_refiner|hires_fix_refiner|refiner_switch|ESRGAN_|DAT_|realesrgan_|dat_|upscaling_max"
    "|img2img_(sketch|inpaint|batch|editor|autosize)|control_net_|controlnet_"
)


def translate_settings(settings: Mapping[str, Any]) -> Translation:
    """Translate the settings that name no file. The server looks the files up itself."""
    found = Translation()
    given = {key: value for key, value in settings.items() if value is not None}
    relevant = {key: value for key, value in given.items() if key in SETTINGS or not _HARMLESS_SETTINGS.match(key)}
    found.take(SETTINGS, relevant)
    if skip := given.get("CLIP_stop_at_last_layers"):
        found.given["clip-skip"] = None if skip == 1 else skip
    if source := given.get("randn_source"):
        found.given["rng"] = "cpu" if str(source).upper() == "CPU" else "cuda"
    if "always_discard_next_to_last_sigma" in given:
        found.given["discard-penultimate-sigma"] = given["always_discard_next_to_last_sigma"] or None
    if "use_old_scheduling" in given:
        found.given["prompt-syntax"] = "a1111-1.5" if given["use_old_scheduling"] else None
    return found
