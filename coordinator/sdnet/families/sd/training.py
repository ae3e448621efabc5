"""How a model was trained: what it predicts, on which noise schedule, and at what size."""

from __future__ import annotations

import logging
import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from sdnet.families.binding import Part
from sdnet.families.sd.versions import BETAS, Version
from sdnet.files.errors import ModelError
from sdnet.files.sources import MAX_CONFIG_BYTES, Settings
from sdnet.files.tensors import TensorFile
from sdnet.text_files import as_text

log = logging.getLogger(__name__)

PREDICTION_NAMES = {"eps": "epsilon", "epsilon": "epsilon", "v": "v", "v_prediction": "v", "v-prediction": "v"}


@dataclass(frozen=True)
class Training:
    prediction: str
    zero_snr: bool = False
    betas: tuple[float, float] = BETAS
    native_size: int | None = None
    is_stated: bool = True  # otherwise `prediction` is only what is usual

    def overridden(self, prediction: str | None) -> Training:
        if prediction is not None and prediction not in PREDICTION_NAMES:
            raise ModelError(f"a model cannot predict {prediction!r}; choose eps or v")
        return self if prediction is None else replace(self, prediction=PREDICTION_NAMES[prediction], is_stated=True)

    def size(self, version: Version) -> int:
        usual = 1024 if version is Version.SDXL else 768 if (version, self.prediction) == (Version.SD2, "v") else 512
        return self.native_size or usual


def from_scheduler(shown: str, settings: Settings, version: Version, inpainting: bool) -> Training:
    if not settings:
        return Training(_unstated(version, inpainting), is_stated=False)
    part = Part(f"the scheduler of {shown}", {}, settings)
    if (prediction := PREDICTION_NAMES.get(str(settings.get("prediction_type") or "epsilon"))) is None:
        raise part.bad_setting("prediction_type")
    if part.whole("num_train_timesteps", 1000) != 1000:
        raise part.bad_setting("num_train_timesteps")
    betas = BETAS
    if settings.get("beta_schedule", "scaled_linear") == "scaled_linear":
        betas = (part.fraction("beta_start", betas[0]), part.fraction("beta_end", betas[1]))
    else:  # people save pipelines with a scheduler's defaults, which no model of these versions was trained on
        log.warning("%s names an unusual beta schedule; sdnet uses Stable Diffusion's", part.shown)
    return Training(prediction, settings.get("rescale_betas_zero_snr") is True, betas)


def from_checkpoint(file: TensorFile, version: Version, inpainting: bool) -> Training:
    """A YAML file beside it counts most, since the user put it there. Then come markers, then metadata."""
    metadata, parameters = file.metadata, yaml_parameters(file.path)
    scaling = dig(parameters, "denoiser_config", "params", "scaling_config", "target")
    stated = [
        parameters.get("parameterization"),
        "v" if isinstance(scaling, str) and "VScaling" in scaling else None,
        "v" if "v_pred" in file.tensors else None,
        metadata.get("modelspec.prediction_type") or metadata.get("modelspec.predict_key"),
        {"true": "v", "false": "epsilon"}.get(metadata.get("ss_v_parameterization", "").lower()),
        "v" if metadata.get("modelspec.architecture", "").endswith("-768-v") else None,
        "epsilon" if parameters else None,  # LDM's default
    ]
    known = [PREDICTION_NAMES[value] for value in stated if isinstance(value, str) and value in PREDICTION_NAMES]
    schedule = Part(f"the YAML file beside {file.path}", {}, {key: _number(parameters.get(key)) for key in _BETA_KEYS})
    resolution = re.fullmatch(r"([1-9][0-9]{2,3})x\1", metadata.get("modelspec.resolution", ""))
    turbo = "turbo" in metadata.get("modelspec.architecture", "")
    return Training(
        prediction=known[0] if known else _unstated(version, inpainting),
        zero_snr="ztsnr" in file.tensors or metadata.get("ss_zero_terminal_snr", "").lower() == "true",
        betas=(schedule.fraction(_BETA_KEYS[0], BETAS[0]), schedule.fraction(_BETA_KEYS[1], BETAS[1])),
        native_size=min(2048, int(resolution[1]) // 64 * 64) if resolution else 512 if turbo else None,
        is_stated=bool(known),
    )


_BETA_KEYS = ("linear_start", "linear_end")


def _number(value: Any) -> float | None:
    """YAML reads 1e-4 as text."""
    try:
        return float(value)
    except (TypeError, ValueError, OverflowError):
        return None


def _unstated(version: Version, inpainting: bool) -> str:
    return "unknown" if version is Version.SD2 and not inpainting else "epsilon"


def yaml_parameters(model_file: Path) -> Settings:
    """`model.params` of the LDM configuration with the same name, as A1111 looks for it."""
    path = next((p for suffix in (".yaml", ".yml") if (p := model_file.with_suffix(suffix)).is_file()), None)
    if path is None:
        return {}
    import yaml  # few models have such a file

    try:
        if path.stat().st_size > MAX_CONFIG_BYTES // 16:
            raise ValueError("too large")
        # The base loader builds only text, lists and mappings, whatever tags the file has.
        with open(path, "rb") as file, as_text(file) as text:
            parameters = dig(yaml.load(text, yaml.BaseLoader), "model", "params")
    except (OSError, ValueError, RecursionError, yaml.YAMLError):
        log.warning("%s cannot be read as a model's configuration, so it is ignored", path)
        return {}
    return parameters if isinstance(parameters, dict) else {}


def dig(value: Any, *keys: str) -> Any:
    for key in keys:
        value = value.get(key) if isinstance(value, dict) else None
    return value
