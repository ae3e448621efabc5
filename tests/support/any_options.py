"""A hypothesis strategy for any valid `Options`. It follows the field table, so a new row needs nothing here.

The files that the options name do not exist, and the pictures' bytes are not pictures.
"""

from functools import partial

from hypothesis import strategies as st

from sdnet.options import (
    FIELDS,
    MAX_SEED,
    PROMPT_FILE_KINDS,
    SIDES,
    UPSCALE_SIDES,
    UPSCALERS,
    Control,
    Lora,
    NamedPicture,
    Options,
    PromptFile,
    Scope,
    adetailer,
    controls,
    ip_adapters,
    parts,
    values,
)

_ODD_TEXT = [
    "a, b",
    'say "hi"',
    "x|y",
    "{a|b}",
    "__cats__",
    "# no",
    "a\nb",
    " gap ",
    "(é:1.2)",
    "猫🐈",
    "\\",
    "0",
    "none",
]
_ODD_FILES = [
    "demo",
    "a.safetensors",
    "a b/é,猫.gguf",
    r"C:\m\a.ckpt",
    "a|b.pt",
    "v:1",
    "x:te=1",
    "caf\udce9.png",
    " a ",
]

texts = st.sampled_from(_ODD_TEXT) | st.text(max_size=12)
files = st.sampled_from(_ODD_FILES) | st.text("abc/._-", min_size=1, max_size=8)
_bytes = st.binary(min_size=1, max_size=12)
picture_bytes = _bytes | st.builds(NamedPicture, _bytes, st.sampled_from(["", "cat.png", "é 猫.jpg"]))
any_picture = files | picture_bytes

_weights = st.floats(-100, 100)
_falling = st.lists(st.floats(0, 1e6), min_size=2, max_size=4, unique=True).map(lambda own: sorted(own, reverse=True))
# For the readers that are more than a range or a choice.
_BY_READER = {
    values.switch: st.booleans(),
    values.path: files,
    values.joined: st.sampled_from(["phone", "unet=a+b,vae=cpu"]),
    values.kernel_modes: st.sampled_from(["on", "off", "auto,vae=off"]),
    parts.read_axes: st.lists(st.sampled_from(["steps=1,2", "eta=0-1 [3]", 'prompt="a, b",{c|d}']), max_size=3),
    adetailer.read_ad_args: st.sampled_from(["", "confidence=0.5"]),
    parts.read_anchor: st.sampled_from(["centre", "left", "12,0"]),
    parts.read_background: st.sampled_from([False, True, "mask"]),
    controls.read_canny: st.sampled_from([False, True, "10:200.5"]),
    parts.read_fill: st.sampled_from(["original", "colours", "grey", "noise", "noise:7"]),
    parts.read_sigmas: _falling,
    parts.read_steps: st.lists(st.integers(1, 50), max_size=3),
    ip_adapters.read_counts: st.lists(st.integers(1, 10), max_size=3),
    ip_adapters.read_strengths: st.lists(st.floats(-10, 10), max_size=3),
    parts.read_upscaler: st.sampled_from(UPSCALERS) | files,
    parts.read_loras: st.lists(
        st.builds(Lora, files, _weights, st.none() | _weights, st.none() | st.integers(1, 64)), max_size=3
    ),
    parts.read_prompt_files: st.lists(
        st.builds(PromptFile, st.sampled_from(PROMPT_FILE_KINDS), texts, st.none() | files), max_size=2
    ),
}


def _values_for(read, pictures):
    if read is values.picture:
        return pictures
    if read is parts.read_pictures:
        return st.lists(pictures, max_size=3)
    if read is controls.read_controls:
        return st.lists(_controls(pictures), max_size=3)
    if not isinstance(read, partial):
        return _BY_READER[read]
    strategies = {
        values.read_whole: st.integers,
        values.read_number: st.floats,
        values.read_text: lambda _limit: texts,
        values.read_choice: lambda names, _spellings: st.sampled_from(names),
        values.read_several: lambda inner, _limit, _blank: st.lists(_values_for(inner, pictures), max_size=3),
        values.read_or_unset: lambda inner: _values_for(inner, pictures),
    }
    return strategies[read.func](*read.args)


def _controls(pictures):
    columns = {field.attribute: _values_for(field.read, pictures) for field in controls.CONTROL_FIELDS}
    columns["image"] |= st.none()

    def control(unit):
        unit["start"], unit["end"] = sorted((unit["start"], unit["end"]))
        if unit["canny"]:
            unit["preprocess"] = "auto"
        return unit

    return st.fixed_dictionaries(columns).map(control)


def any_options(scopes=tuple(Scope), pictures=any_picture, **own):
    """Options that set any of the fields in `scopes`.

    `pictures` gives the input pictures. `own` has strategies in place of some fields' usual ones, and None for a field
    that is to keep its default.
    """
    fields = [field for field in FIELDS.values() if field.scope in scopes and not field.is_control_column]
    strategies = {field.name: _values_for(field.read, pictures) for field in fields}
    strategies |= {name: st.integers(1, 4096) for name in SIDES if name in strategies}
    strategies = {name: strategy for name, strategy in (strategies | own).items() if strategy is not None}

    @st.composite
    def options(draw):
        # One number picks the fields, which is far quicker than a draw for each. It shrinks towards none of them.
        chosen = int.from_bytes(draw(st.binary(min_size=len(strategies) // 8 + 1, max_size=len(strategies) // 8 + 1)))
        given = {name: draw(strategy) for at, (name, strategy) in enumerate(strategies.items()) if chosen >> at & 1}
        if "seed" in given:
            given["seed"] = min(given["seed"], MAX_SEED + 1 - given.get("batch_count", 1))
        if given.keys() & UPSCALE_SIDES.values():
            given.pop("upscale_scale", None)
        if "controls" in given:
            given["controls"] = [_completed(unit, given, draw, pictures) for unit in given["controls"]]
        return Options(**given)

    return options()


def _completed(unit, given, draw, pictures):
    """A ControlNet may go without a picture only where something is redrawn."""
    if isinstance(unit, Control):
        return unit
    if unit["image"] is None and given.get("init_img") is None and not given.get("tiled"):
        unit["image"] = draw(pictures)
    return Control(**unit)
