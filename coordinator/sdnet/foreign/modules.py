"""The preprocessors of A1111's and Forge's ControlNet units, which they call modules, that sdnet has a detector for."""

from __future__ import annotations

# The name that sdnet writes comes first. The others are other networks, or older names, for the same kind of map.
_NAMES = {
    "pose": ("dw_openpose_full", "openpose", "openpose_full", "openpose_hand", "openpose_face"),
    "depth": (
        "depth_anything_v2",
        "depth_anything",
        "depth_midas",
        "depth",
        "depth_zoe",
        "depth_leres",
        "depth_leres++",
    ),
    "lineart": ("lineart_realistic", "lineart", "lineart_coarse", "lineart_anime"),
    "canny": ("canny",),
    "none": ("none",),
}
# The value of `Control.preprocess` for each module.
MODULES = {name: preprocess for preprocess, names in _NAMES.items() for name in names}


def preprocess_of_module(name: str) -> str | None:
    """The value of `Control.preprocess`, or None if sdnet has no such detector. A remark may follow the name."""
    return MODULES.get(name.strip().lower().partition(" (")[0] or "none")


def module_of_preprocess(preprocess: str) -> str:
    """With "auto" still in place after a picture is prepared, nothing was detected."""
    return _NAMES.get(preprocess, _NAMES["none"])[0]
