"""spandrel's ESRGAN and compact networks. Its package imports torchvision, which these two do not need."""

import importlib
import importlib.metadata
import sys
import types

import numpy as np
import torch
from PIL import Image


def _module(name):
    if "spandrel" not in sys.modules:
        package = sys.modules["spandrel"] = types.ModuleType("spandrel")
        package.__path__ = [f"{importlib.metadata.distribution('spandrel').locate_file('spandrel')}"]
    return importlib.import_module(f"spandrel.{name}")


def load(state):
    """Its own loader works out the network from the tensors."""
    state = _module("__helpers.canonicalize").canonicalize_state_dict(state)
    known = _module("architectures.ESRGAN").ESRGANArch(), _module("architectures.Compact").CompactArch()
    return next(each for each in known if each.detect(state)).load(state).model.eval()


def enlarge(network, picture):
    x = torch.from_numpy(np.asarray(picture, np.float32) / 255).permute(2, 0, 1)[None]
    with torch.no_grad():
        y = network(x)[0].permute(1, 2, 0).numpy()
    return Image.fromarray(np.rint(y.clip(0, 1) * 255).astype(np.uint8))
