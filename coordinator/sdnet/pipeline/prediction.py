"""SD 2 files do not say whether they predict the noise or v. One run of the UNet tells."""

from __future__ import annotations

from weakref import WeakKeyDictionary

import numpy as np

from sdnet.cluster import Conditioning, Events, Session
from sdnet.models import Model
from sdnet.networks import UNet

V_SIZE = 768  # the SD 2 models that predict v were trained at this size

_found: WeakKeyDictionary[UNet, str] = WeakKeyDictionary()


def native_size(model: Model) -> int:
    return V_SIZE if model.prediction == "unknown" and _found.get(model.unet) == "v" else model.native_size


def prediction_of(model: Model, session: Session, events: Events) -> str:
    """A1111's test: at the last timestep a noise predictor echoes a flat input, and a v predictor falls far below."""
    if model.prediction != "unknown":
        return model.prediction
    if model.inpainting:
        return "epsilon"
    if model.unet not in _found:
        flat = np.full((1, 8, 8, model.latent_channels), 0.5, np.float32)
        text = np.full((1, 77, model.unet.config.text_width), 0.5, np.float32)
        offset = float((session.predict(flat, 999, Conditioning(text)) - flat).mean())
        found = _found[model.unet] = "v" if offset < -1 else "epsilon"
        events.decision(
            "", f"{model.label} predicts {found}, by one UNet run ({offset:.2f}); --prediction overrides it"
        )
    return _found[model.unet]
