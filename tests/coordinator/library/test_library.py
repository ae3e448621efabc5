"""The library on real folders, with no server."""

import errno
import io
import json
import os
import shutil
import sqlite3
import stat
import time
import zipfile
from contextlib import ExitStack, closing
from datetime import date, datetime
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import ExifTags, Image, ImageFile, PngImagePlugin

from sdnet.library import follower, trash
from sdnet.library.archive import LEFT_OUT, zipped
from sdnet.library.facts import read_facts
from sdnet.library.folders import Roots
from sdnet.library.library import Filters, Library
from sdnet.library.marks import JOURNAL, MARKS, Verdict, changing_marks, content_id_of, read_marks
from sdnet.library.search import MAX_TERMS, folded, natural_key, terms
from sdnet.library.sources import source_of
from sdnet.library.thumbnails import reduced
from support.library import write
from support.workers import wait_until

RELEASES = Path(__file__).parents[2] / "releases"
OWN = "20270104-120000-000000-5.png"


@pytest.fixture
def gallery(tmp_path):
    return tmp_path / "gallery"


@pytest.fixture
def photos(tmp_path):
    (tmp_path / "photos").mkdir()
    return tmp_path / "photos"


@pytest.fixture
def start(tmp_path, gallery, photos, monkeypatch):
    monkeypatch.setenv("SDNET_HOME", str(tmp_path / "home"))
    for name, value in {"POLL_SECONDS": 0.01, "_POLL_REST": 5, "_LISTING_REST": 0}.items():
        monkeypatch.setattr(follower, name, value)
    with ExitStack() as stack:

        def start(*libraries, follow=True):
            library = stack.enter_context(closing(Library(Roots(gallery, libraries or [photos]))))
            if follow:
                library.follower.start()
                wait_until(lambda: library.follower.progress() is None)
            return library

        yield start


def listed(library, **filters):
    return library.files(library.keys(Filters(**filters)))


def names(library, **filters):
    return [file.name for file in listed(library, **filters)]


def shows(library, *expected, **filters):
    wait_until(lambda: sorted(names(library, **filters)) == sorted(expected), what=f"{expected} under {filters}")


def key_of(library, name, **filters):
    return wait_until(lambda: [file.row.key for file in listed(library, **filters) if file.name == name])[0]


def make_farm(folder):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / JOURNAL).touch()
    return folder


def test_a_search_finds_words_in_any_script_and_takes_every_sign_as_text(start, gallery):
    write(gallery / "a.png", "A Red\nlighthouse, 100% Straße", 42, "klein")
    write(gallery / "b.jpg", '東京の夜景, a red sign with 5" nails and snake_case*', 142)
    write(gallery / "Café.webp", "ΟΔΟΣ КРАСНЫЙ lighthouse red", 7)
    write(gallery / OWN, "an owl", 5)
    for number, name in enumerate(("a.png", "b.jpg", "Café.webp")):
        os.utime(gallery / name, (0, datetime(2025, 3, 1 + number, 23, 59).timestamp()))
    library = start()
    assert names(library) == [OWN, "Café.webp", "b.jpg", "a.png"]
    expected = {
        "LIGHT red": ["Café.webp", "a.png"],
        '"red lighthouse"': ["a.png"],
        "“red lighthouse”": ["a.png"],
        "strasse": ["a.png"],
        "夜": ["b.jpg"],
        "οδος красн": ["Café.webp"],
        "cafe.WEBP": ["Café.webp"],
        "ＫＬＥＩＮ": ["a.png"],
        "%": ["a.png"],
        "_": ["b.jpg"],
        "*": ["b.jpg"],
        '5"': ["b.jpg"],
        "r_d": [],
        "r?d": [],
        "[r]ed": [],
        "😀" * 20_000: [],
        "red\0 \ud800": [],
        "42": ["a.png"],
        "2025-03-02": ["b.jpg"],
        "20270104-1200": [OWN],
        "12": [],
    }
    assert {query: names(library, q=query) for query in expected} == expected
    assert names(library, model="klein") == ["a.png"]
    assert names(library, since=date(2025, 3, 2), until=date(2025, 3, 2)) == ["b.jpg"]
    assert len(names(library, since=date.min, until=date.max)) == 4
    assert library.facets().models == ["demo", "klein"]


@given(st.text(st.sampled_from('ab "“”\n%é한ß\u0301'), max_size=60))
def test_a_prompt_that_is_pasted_finds_itself(prompt):
    found = terms(prompt)
    assert len(found) <= MAX_TERMS and all(term and term in folded(prompt) for term in found)


@given(st.lists(st.integers(0, 10**30), unique=True))
def test_names_sort_as_people_count(numbers):
    expected = ["A.png", *(f"a-{number}.png" for number in sorted(numbers))]
    assert sorted([*(f"a-{number}.png" for number in numbers), "A.png"], key=natural_key) == expected


def test_only_what_belongs_to_a_folder_is_shown_and_each_file_once(start, gallery, photos, tmp_path):
    write(gallery / OWN, recorded=False)
    write(gallery / "sub/output.jpg")
    write(gallery / "holiday.jpg", recorded=False)
    write(gallery / "shared/lent.png", recorded=False)
    write(photos / "deep/er/any.webp", recorded=False)
    for hidden in (".dot.png", ".cache/thumb.png"):
        write(photos / hidden)
    (photos / "link.png").symlink_to(write(tmp_path / "outside/secret.png"))
    (photos / "linked").symlink_to(tmp_path / "outside")
    (photos / "loop").symlink_to(photos)
    os.mkfifo(photos / "pipe.png")
    library = start(photos, photos / "loop", photos / "deep", gallery / "shared")
    shows(library, OWN, "output.jpg", "lent.png", "any.webp")
    counts = {folder.name: count for folder, count in library.facets().folders.items()}
    assert counts == {"Gallery": 2, "photos": 0, "deep": 1, "shared": 1}
    library.close()
    assert sorted(names(start(follow=False))) == [OWN, "any.webp", "output.jpg"]


def test_a_file_that_became_a_link_is_not_served(start, photos, tmp_path):
    write(photos / "sub/a.png")
    library = start()
    key = key_of(library, "a.png")
    library.follower.close()
    (photos / "sub").rename(tmp_path / "outside")
    (photos / "sub").symlink_to(tmp_path / "outside")
    assert library.current(key) is None and not library.delete([key]).done


@pytest.mark.parametrize("few", [2000, 0], ids=["small", "large"])
def test_it_follows_files_that_come_change_move_and_go(start, photos, monkeypatch, few):
    monkeypatch.setattr(follower, "_FEW_FILES", few)
    library = start()
    odd = os.fsdecode(b"a #1 %20 \xff.PNG")
    whole = write(photos / "a.png").read_bytes()
    first = key_of(library, "a.png")
    write(photos / "a.png", "replaced")
    shows(library, "a.png", q="replaced")
    assert library.current(first) is None
    (photos / "a.png").write_bytes(whole)  # in place, which leaves the folder's time as it is
    shows(library, "a.png", q="house")
    (photos / "sub").mkdir()
    (photos / "a.png").rename(photos / "sub" / odd)
    shows(library, "a #1 %20 \ufffd.PNG")
    assert library.current(library.keys(Filters())[0]).path.read_bytes() == whole
    shutil.rmtree(photos / "sub")
    shows(library)


@pytest.mark.parametrize("suffix", [".png", ".jpg", ".webp"])
def test_a_half_written_file_is_damaged_until_it_is_whole(start, photos, monkeypatch, suffix):
    monkeypatch.setattr(follower, "_SWEEP_REST", 10**9)
    path = write(photos / f"a{suffix}")
    whole = path.read_bytes()
    path.write_bytes(whole[:-5])
    library = start()
    assert [file.row.damaged for file in listed(library)] == [True]
    path.write_bytes(whole)
    wait_until(lambda: [file.row.damaged for file in listed(library)] == [False])


def test_the_facts_of_other_programs_files_are_read_without_decoding(tmp_path, monkeypatch):
    image = Image.new("RGB", (8, 6))
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    image.save(tmp_path / "phone.jpg", exif=exif)
    with open(tmp_path / "phone.jpg", "ab") as file:
        file.write(bytes(50_000))  # as a video that a phone appends
    image.save(tmp_path / "bare.png")
    bare = (tmp_path / "bare.png").read_bytes()
    with open(tmp_path / "late.png", "wb") as file:
        file.write(bare[:-12])
        PngImagePlugin.putchunk(file, b"tEXt", b"parameters\0a fox\nSteps: 2, Seed: 9")
        file.write(bare[-12:])
    nodes = {
        "1": ("CheckpointLoaderSimple", {"ckpt_name": "dreamy.safetensors"}),
        "2": ("CLIPTextEncode", {"text": "an owl", "clip": ["1", 1]}),
        "3": ("EmptyLatentImage", {"width": 64, "height": 64}),
        "4": ("KSampler", {"model": ["1", 0], "positive": ["2", 0], "latent_image": ["3", 0], "seed": 3}),
    }
    text = PngImagePlugin.PngInfo()
    text.add_text("prompt", json.dumps({id: {"class_type": a, "inputs": b} for id, (a, b) in nodes.items()}))
    image.save(tmp_path / "comfy.png", pnginfo=text)
    decoded = []
    monkeypatch.setattr(ImageFile.ImageFile, "load", decoded.append)
    facts = {path.stem: read_facts(str(path)) for path in tmp_path.iterdir()}
    assert not decoded and not any(each.damaged or each.has_record for each in facts.values())
    assert (facts["phone"].width, facts["late"].prompt, facts["late"].seed) == (6, "a fox", "9")
    assert (facts["comfy"].prompt, facts["comfy"].model, facts["comfy"].seed) == ("an owl", "dreamy", "3")
    monkeypatch.undo()
    assert Image.open(io.BytesIO(reduced(tmp_path / "phone.jpg", 4))).size == (3, 4)


@given(st.sampled_from([".png", ".jpg", ".webp"]), st.integers(0, 400), st.binary(max_size=8))
def test_any_damage_to_a_file_still_gives_facts(tmp_path_factory, suffix, place, noise):
    path = tmp_path_factory.getbasetemp() / f"damaged{suffix}"
    path.unlink(missing_ok=True)
    whole = write(path).read_bytes()
    path.write_bytes(whole[:place] + noise + whole[place + 4 :])
    assert read_facts(str(path)).content == content_id_of(path)


@pytest.mark.parametrize("harm", ["missing", "garbage", "newer", "pages", "unwritable"])
def test_the_index_is_rebuilt_with_the_same_keys_marks_and_trash(start, photos, tmp_path, harm):
    for name in "abc":
        write(photos / f"{name}.png", name)
    library = start()
    keys = [key_of(library, f"{name}.png") for name in "abc"]
    library.mark(keys[:2], True, None)
    library.delete(keys[1:2])
    library.close()
    [path] = tmp_path.glob("home/index/v1/*.sqlite")
    assert stat.S_IMODE(path.stat().st_mode) == 0o600
    data = path.read_bytes()
    if harm == "newer":
        with closing(sqlite3.connect(path)) as connection:
            connection.executescript("PRAGMA user_version = 99; DROP TABLE files")
    elif harm in ("garbage", "pages"):
        path.write_bytes((data[:8192] if harm == "pages" else b"").ljust(len(data), b"x"))
    else:
        shutil.rmtree(path.parent)
        if harm == "unwritable":
            path.parent.touch()
    library = start()
    shows(library, "a.png", "c.png")
    shows(library, "b.png", deleted=True)
    assert library.restore(keys[1:2]).done == keys[1:2]
    assert sorted(library.keys(Filters(starred=True))) == sorted(keys[:2])


def test_two_servers_share_a_home_and_see_each_others_changes(start, photos):
    write(photos / "a.png")
    one, other = start(), start()
    key = key_of(one, "a.png")
    one.mark([key], True, None)
    shows(other, "a.png", starred=True)
    other.delete([key])
    shows(one, "a.png", deleted=True, starred=True)


def test_a_star_survives_a_rename_a_move_and_a_disk_that_is_away(start, gallery, photos, tmp_path):
    write(gallery / "old/a.png")
    library = start()
    library.mark([key_of(library, "a.png")], True, None)
    (gallery / "old/a.png").rename(photos / "b.png")
    wait_until(lambda: read_marks(photos).stars)
    photos.rename(tmp_path / "unplugged")
    shows(library)
    (tmp_path / "unplugged").rename(photos)
    shows(library, "b.png", starred=True)
    library.mark([key_of(library, "b.png")], False, None)
    assert names(library, starred=True) == [] and not read_marks(gallery / "old").stars


def test_a_farm_is_a_folder_with_verdicts_and_its_earlier_pictures_are_another(start, photos):
    out = shutil.copytree(RELEASES / "e26d022/farm", photos / "out")
    assert (out / "contact-sheet.jpg").exists()
    for path in out.glob("*.png"):
        path.unlink()
    for name in ("A-10.png", "A.png", "A-2.png", "earlier/A.v1.png"):
        write(out / name, name)
    Image.new("RGB", (8, 8)).save(out / "sdnet-contact-sheet.jpg", comment=b"sdnet farm: sdnet-contact-sheet.jpg\n")
    library = start()
    shows(library, "A.png", "A-2.png", "A-10.png")
    ids = {folder.name: id for id, folder in library.folders().items()}
    assert list(ids) == ["photos", "photos/out", "photos/out/earlier"]
    assert names(library, folder=ids["photos/out"]) == ["A.png", "A-2.png", "A-10.png"]

    keys = [key_of(library, "A.png"), key_of(library, "A.v1.png", folder=ids["photos/out/earlier"])]
    outcome = library.mark(keys, None, Verdict.REJECTED)
    assert outcome.done == keys[:1] and "A.v1.png" in outcome.problems[0]
    with changing_marks(out) as marks:  # as `sdnet pick` does
        assert marks.verdict("A.png", content_id_of(out / "A.png")) is Verdict.REJECTED
        marks.set_verdict("A-2.png", content_id_of(out / "A-2.png"), Verdict.KEPT)
    shows(library, "A-2.png", verdict=Verdict.KEPT)
    assert names(library, verdict="none") == ["A-10.png"]
    assert list(library.facets().verdicts.values()) == [{Verdict.KEPT: 1, Verdict.REJECTED: 1}]
    write(out / "A.png", "redone")
    shows(library, "A.png", "A-10.png", verdict="none")


def test_a_folder_becomes_a_farms_when_its_journal_appears(start, photos):
    write(photos / "out/a.png")
    library = start()
    make_farm(photos / "out")
    shows(library, "a.png", verdict="none")


def test_damaged_marks_are_not_overwritten(start, photos):
    write(photos / "a.png")
    (photos / MARKS).write_text("{")
    library = start()
    [problem] = library.mark([key_of(library, "a.png")], True, None).problems
    assert "is damaged" in problem and str(photos) not in problem and (photos / MARKS).read_text() == "{"


def test_the_trash_replaces_nothing_and_empties_itself(start, gallery, monkeypatch):
    old = write(gallery / "a.png", "old").read_bytes()
    (gallery / OWN).touch()
    library = start()
    first, empty = key_of(library, "a.png"), key_of(library, OWN)
    assert not library.purge([first]).done
    assert library.delete([first, empty]).done == [first, empty] and os.listdir(gallery) == [trash.TRASH]
    new = write(gallery / "a.png", "new").read_bytes()
    assert "a_2.png" in library.restore([first]).problems[0]
    assert [(gallery / name).read_bytes() for name in ("a.png", "a_2.png")] == [new, old]
    assert library.purge([empty]).done == [empty] and not (gallery / trash.TRASH).exists()

    library.delete([key_of(library, "a.png")])
    assert library.facets().deleted == 1
    [bin] = (gallery / trash.TRASH).iterdir()
    bin.rename(bin.with_name(f"{int(time.time()) - trash.KEPT_SECONDS - 1}-0123abcd"))
    wait_until(lambda: os.listdir(gallery) == ["a_2.png"])
    shows(library, deleted=True)


def test_a_picture_that_was_replaced_is_not_deleted_in_place_of_the_one_that_was_shown(start, photos):
    write(photos / "a.png")
    library = start()
    key = key_of(library, "a.png")
    library.follower.close()
    write(photos / "a.png", "another picture")
    assert "replaced" in library.delete([key]).problems[0] and (photos / "a.png").exists()


def test_a_read_only_folder_gives_one_clear_problem(start, photos, monkeypatch):
    def refuse(*_, **__):
        raise OSError(errno.EROFS, os.strerror(errno.EROFS))

    for name in "ab":
        write(photos / f"{name}.png", name)
    library = start()
    keys = [key_of(library, "a.png"), key_of(library, "b.png")]
    monkeypatch.setattr(Path, "mkdir", refuse)  # root may write anywhere
    deleting, marking = library.delete(keys), library.mark(keys, True, None)
    assert deleting.problems == ["“a.png” and 1 more in “photos” cannot be deleted: Read-only file system"]
    assert "“photos”: Read-only file system" in marking.problems[0] and deleting.done == marking.done == []


def test_an_archive_has_unique_names_and_says_what_it_lacks(start, photos):
    paths = [write(photos / name, name) for name in ("a/x.png", "b/X.png", "c/x_2.png", "d/y\\x.png", "e/gone.png")]
    library = start()
    files = sorted(listed(library), key=lambda file: file.path)
    paths.pop().unlink()
    with zipfile.ZipFile(io.BytesIO(b"".join(zipped(files, len(files))))) as archive:
        assert archive.namelist() == ["x.png", "X_2.png", "x_2_2.png", "y_x.png", LEFT_OUT]
        assert list(map(archive.read, archive.namelist()[:4])) == [path.read_bytes() for path in paths]


def test_the_pictures_of_an_earlier_release_lead_to_their_source(start, photos):
    shutil.copy(RELEASES / "f0e39ad/photo.png", photos / "renamed.png")
    shutil.copytree(RELEASES / "f0e39ad/pictures", photos / "pictures")
    Image.new("RGB", Image.open(photos / "renamed.png").size).save(photos / "photo.png")
    for path in photos.glob("*.png"):
        os.utime(path, (1, 1))
    library = start()
    sources = {file.name: source_of(library, file) for file in listed(library)}
    found = {name: (source.file.name, source.relation) for name, source in sources.items() if source}
    assert found == {"tiles.png": ("renamed.png", "img2img"), "region.png": ("renamed.png", "inpaint")}
