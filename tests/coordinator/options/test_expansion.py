"""`--vary`, folders of pictures and wildcards, as the single pictures that they stand for."""

import itertools
from fractions import Fraction
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sdnet import Options, SdnetError
from sdnet.options.axes import read_axis, spelt_out
from sdnet.options.expansion import expand, is_series, picture_count, with_seeds


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def series(**given):
    return expand(Options.from_dict(given))


def column(name, **given):
    return [getattr(cell.options, name) for cell in series(**given).cells]


def touch(folder, *names):
    Path(folder).mkdir(exist_ok=True)
    for name in names:
        Path(folder, name).touch()


@pytest.mark.parametrize(
    ("text", "entries"),
    [
        ("CFG Scale= 3, 5 ,7.5,", ["3", "5", "7.5"]),
        ("seed=1-3,9", ["1", "2", "3", "9"]),
        ("seed=3–1", ["3", "2", "1"]),
        ("steps=10-35 (+10)", ["10", "20", "30"]),
        ("strength=0.1-0.3(+0.1)", ["0.1", "0.2", "0.3"]),
        ("eta=0-1 [3]", ["0", "0.5", "1"]),
        ("steps=1-10 [3]", ["1", "5", "10"]),
        ('prompt=1-3,"red, old",', ["1-3", "red, old", ""]),
    ],
)
def test_values_and_ranges(text, entries):
    assert spelt_out(read_axis(text)).entries == entries


@given(st.integers(0, 500), st.integers(1, 50), st.integers(1, 20), st.booleans())
def test_a_decimal_range_meets_its_end_by_step_and_by_count(first, step, steps, falling):
    wanted = [Fraction(first + step * index, 100) for index in range(steps + 1)][:: -1 if falling else 1]
    ends = f"eta={float(wanted[0])}-{float(wanted[-1])}"
    for text in (f"{ends} ({float(wanted[1] - wanted[0]):+})", f"{ends} [{steps + 1}]"):
        assert list(map(Fraction, spelt_out(read_axis(text)).entries)) == wanted


@given(st.lists(st.text('ab ,"|=é', min_size=1).map(str.strip).filter(bool), min_size=1, max_size=4))
def test_any_texts_pass_through_a_list_of_values(texts):
    assert read_axis(Options(vary={"prompt": texts}).vary[0]).entries == texts


@given(
    st.lists(st.sampled_from([*'-,"[]()+.1 ', "99999999", "none"]), max_size=10),
    st.sampled_from(["seed", "eta", "lora"]),
)
def test_any_values_give_a_grid_or_a_message(pieces, name):
    try:
        cells = series(vary=[f"{name}={''.join(pieces)}"]).cells
    except SdnetError as error:
        assert "--vary" in str(error) and error.problem.field == "vary"
    else:
        assert 1 <= len(cells) <= 1000


@given(
    st.dictionaries(
        st.sampled_from(["steps", "cfg-scale", "clip-skip", "eta"]),
        st.lists(st.integers(1, 9), min_size=1, max_size=3),
        min_size=1,
        max_size=3,
    ),
    st.integers(1, 2),
)
def test_the_cells_are_every_combination_with_the_first_axis_across(axes, batch):
    options = Options(vary=axes, batch_count=batch)
    found, axes = expand(options), axes | ({"seed": [42, 43]} if batch > 1 else {})
    assert found.headings == tuple(tuple(f"{flag}: {value}" for value in own) for flag, own in axes.items())
    combinations = [dict(zip(axes, each[::-1], strict=True)) for each in itertools.product(*reversed(axes.values()))]
    assert [cell.options for cell in found.cells] == list(map(Options.from_dict, combinations))
    assert [cell.varied for cell in found.cells] == [{k: str(v) for k, v in each.items()} for each in combinations]
    assert picture_count(options) == len(combinations) and not any(is_series(cell.options) for cell in found.cells)


def test_a_prompt_is_searched_for_the_first_value(caplog):
    assert column("prompt", prompt="a red house", vary="prompt=red,blue,") == [
        "a red house",
        "a blue house",
        "a  house",
    ]
    assert column("negative_prompt", prompt="red", negative="no red", vary="Prompt S/R=red,tan") == ["no red", "no tan"]
    assert not caplog.text
    assert column("prompt", prompt="a house", vary="prompt=a boat,a tree") == ["a boat", "a tree"]
    assert "each value replaces all of it" in caplog.text


def test_wildcards_follow_the_seed_and_no_other_axis():
    prompt = "{" + "|".join(map(str, range(1000))) + "}"
    cells = series(prompt=prompt, vary=["steps=1,2", "seed=5-6"]).cells
    five, six = column("prompt", prompt=prompt, seed=5, batch_count=2)
    assert [cell.options.prompt for cell in cells] == [five, five, six, six] and five != six
    assert cells[-1].varied == {"steps": "2", "seed": "6", "wildcards": six}
    assert column("prompt", prompt=prompt, seed=5, batch_count=2, subseed_strength=0.1) == [five, five]


@pytest.mark.parametrize(
    "given",
    [
        {"vary": "control-net=none,b", "control_net": "a", "control_image": "x", "canny": True},
        {"vary": "ip-adapter=none,b", "ip_adapter_image": "x", "ip_adapter_strength": 0.5, "clip_vision": "c"},
        {"vary": "upscale-model=none,b", "upscale_scale": 2},
        {"vary": "init-img=none,b", "mask": "m", "only_masked": True, "strength": 0.5},
        {"vary": "lora=none,b:0.5"},
    ],
)
def test_none_draws_the_picture_without_an_option_and_its_settings(given):
    without, with_it = series(**given).cells
    flag, _, value = given.pop("vary").replace("none,", "").partition("=")
    assert without.options == Options() and with_it.options == Options.from_dict(given | {flag: value})


def test_files_are_labelled_by_as_much_of_their_paths_as_tells_them_apart():
    found = series(vary=["vae=x/a.ckpt,x/b/model.ckpt", "model=x/old/a.ckpt,x/new/a.ckpt"])
    assert found.headings == (("vae: a.ckpt", "vae: model.ckpt"), ("model: old/a.ckpt", "model: new/a.ckpt"))
    found = expand(Options(vary=("model=/home/ann/old/a.ckpt,/srv/new/a.ckpt,/home/ann/b.ckpt,demo",)))
    assert found.headings == (("model: old/a.ckpt", "model: new/a.ckpt", "model: b.ckpt", "model: demo"),)


def test_a_folder_is_drawn_in_natural_order_with_the_masks_of_the_same_names():
    touch("in", "f10.JPG", "f2.png", "Ёлка.webp", "._f2.png", "Thumbs.db", "notes.txt")
    touch("in/more.png", "f1.png")
    touch("masks", "f2_mask.png", "f10.png", "е\u0308лка.png", "spare.png")
    assert [cell.varied for cell in series(init_img="in", mask="masks").cells] == [
        {"init-img": "f2.png", "mask": "f2_mask.png"},
        {"init-img": "f10.JPG", "mask": "f10.png"},
        {"init-img": "Ёлка.webp", "mask": "е\u0308лка.png"},
    ]
    assert column("mask", init_img="in/f2.png", mask="masks") == [str(Path("masks/f2_mask.png"))]
    assert column("seed", init_img="in", batch_count=2) == [42, 43] * 3


def test_each_controlnet_may_have_a_folder_a_file_or_no_picture():
    touch("in", "a.png", "b.png")
    touch("poses", "b.png", "a_pose.png")
    units = column("controls", init_img="in", control_net=[*"xyz"], control_image=["poses", None, "one.png"])
    assert [[unit.image for unit in own] for own in units] == [
        [str(Path("poses", name)), None, "one.png"] for name in ("a_pose.png", "b.png")
    ]


def test_control_pictures_whose_names_do_not_match_are_not_paired_by_order():
    touch("in", "cat.png", "dog.png")
    touch("poses", "1.png", "2.png")
    with pytest.raises(SdnetError, match=r"no picture named like cat\.png"):
        series(init_img="in", control_net="x", control_image="poses")


def test_a_controlnets_pictures_may_all_come_from_the_grid():
    touch("poses", "1.png", "2.png")
    units = column("controls", control_net="x", vary="control-image=poses")
    assert [Path(unit.image).name for [unit] in units] == ["1.png", "2.png"]


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ({"vary": "seed=1-99999999999999"}, "99,999,999,999,999 values, and a grid may have 1,000"),
        ({"vary": "eta=0-1 (+0.00000000001)"}, "may have 1,000"),
        ({"vary": ["seed=1-1000", "steps=1-1000"]}, r"1,000,000 pictures \(1000 of seed x 1000 of steps\)"),
        ({"init_img": "in", "batch_count": 501}, "501 in a batch x 2 in the folder"),
        ({"vary": ["seed=1", "steps=1", "eta=1", "rng=cpu"]}, "3 times"),
        ({"vary": "cfg"}, "takes OPTION=A,B,C"),
        ({"vary": "stpes=1,2"}, "did you mean 'steps'"),
        ({"vary": "steps="}, "no values"),
        ({"vary": "steps=1,many"}, "'many'"),
        ({"vary": "strength=0.2-0.8"}, "give a step"),
        ({"vary": 'prompt="a,b'}, "never closed"),
        ({"vary": "place=a,b"}, "cannot vary --place"),
        ({"vary": ["steps=1", "steps=2"]}, "twice"),
        ({"vary": "seed=-1,-1"}, "fixed seeds"),
        ({"vary": "seed=1,2", "batch_count": 2}, "leave one of them out"),
        ({"vary": "prompt-sr=red,blue"}, "neither prompt holds 'red'"),
        ({"vary": "subseed=1,2"}, "without --subseed-strength"),
        ({"vary": "control-strength=0,1"}, "without --control-net"),
        ({"vary": "tile-size=64,128"}, "without --tiled"),
        ({"vary": "steps=1,2", "mode": "upscale"}, "only enlarged"),
        ({"vary": "init-img=a,b", "init_img": "in"}, "is a folder"),
        ({"vary": "init-img=empty"}, "holds no pictures"),
        ({"vary": "width=64,9000"}, "--width must be a whole number from 1 to 8192"),
        ({"init_img": "empty"}, "holds no pictures"),
        ({"init_img": "in", "mask": "some"}, "no picture named like b.png"),
        ({"init_img": "in", "control_net": "x", "control_image": "some"}, "no picture named like b.png"),
    ],
)
def test_refusals_name_the_cause(given, cause):
    touch("in", "a.png", "b.png")
    touch("some", "a.png", "c.png")
    touch("empty")
    with pytest.raises(SdnetError, match=cause) as refusal:
        series(**given)
    problem = refusal.value.problem
    assert problem.field == "vary" if "vary" in given else problem.field in (*given, "control_image")
    assert not any("--" in part for part in (*problem.cause, problem.remedy) if isinstance(part, str))


def test_a_cell_knows_the_fields_that_the_grid_set():
    cells = series(prompt="red", vary=["sampler=a,b", "prompt-sr=red,tan"], batch_count=2).cells
    assert {cell.varied_fields for cell in cells} == {frozenset({"sampling_method", "prompt"})}
    assert series(prompt="{a|b}", sampler="a").cells[0].varied_fields == set()


@pytest.mark.parametrize(
    ("given", "seeds"),
    [
        ({"seed": 5}, [(5, 0), (6, 0)]),
        ({"seed": 5, "subseed": 8, "subseed_strength": 0.1}, [(5, 8), (5, 9)]),
        ({"seed": -1}, [(-1, 0), (-1, 0)]),
        ({"seed": 5, "subseed": -1, "subseed_strength": 0.1}, [(5, -1), (5, -1)]),
    ],
)
def test_a_plain_batch_has_a_cell_for_each_seed(given, seeds):
    found = series(**given, batch_count=2, output="out.png")
    assert found.is_plain_batch and not found.headings and not any(cell.varied for cell in found.cells)
    wanted = [Options.from_dict(given | {"seed": seed, "subseed": subseed}) for seed, subseed in seeds]
    assert [cell.options for cell in found.cells] == wanted
    assert not series(prompt="{a|b}").is_plain_batch


def test_an_upscale_keeps_only_its_own_options():
    [cell] = series(mode="upscale", init_img="a.png", prompt="{a|b}", batch_count=3, upscale_repeats=2).cells
    assert cell.options == Options(mode="upscale", init_img="a.png", upscale_repeats=2)


def test_only_negative_seeds_are_drawn():
    fixed = Options(seed=1, subseed=2)
    assert with_seeds(fixed) == fixed
    drawn = [with_seeds(Options(seed=-1, subseed=-1, subseed_strength=0.5)) for _ in range(3)]
    assert len({seed for each in drawn for seed in each.seeds(0) if 0 <= seed < 2**32 - 1000}) == 6
    assert with_seeds(Options(seed=7, subseed=-1)).seeds(0) == (7, 0)


def test_a_folder_past_the_limit_is_refused():
    touch("in", *(f"{number}.png" for number in range(1001)))
    with pytest.raises(SdnetError, match="may hold 1,000 pictures"):
        series(init_img="in")
