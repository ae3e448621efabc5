import json
from html.parser import HTMLParser
from urllib.parse import unquote

import pytest
from PIL import Image

from sdnet.farm.contact_sheets import PICTURES_A_SHEET, earlier_sheets, write_contact_sheets
from sdnet.farm.manifest import ManifestEntry, write_manifest

MARKUP = '"><script>alert(1)</script><img src=x onerror=alert(1)> & 猫'


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data


def test_prompts_names_and_errors_stay_text(tmp_path):
    entries = [ManifestEntry(2, "a #1?.png", MARKUP, 7, (MARKUP,), 1.5), ManifestEntry(3, None, "", None, error=MARKUP)]
    manifest = json.loads(write_manifest(tmp_path, iter(entries)).read_text(encoding="utf-8"))
    assert manifest["version"] == 1
    assert [ManifestEntry(**{**item, "workers": tuple(item["workers"])}) for item in manifest["pictures"]] == entries
    page = Page(tmp_path / "index.html")
    assert page.text.count(MARKUP) == 3 and "script" not in dict(page.tags)
    [image] = [attributes for tag, attributes in page.tags if tag == "img"]
    assert image["alt"] == MARKUP and "#" not in image["src"] and unquote(image["src"]) == "./a #1?.png"


def test_an_interrupted_manifest_leaves_the_old_one(tmp_path):
    def interrupted():
        yield ManifestEntry(1, "a.png", "a", 1)
        raise KeyboardInterrupt

    path = write_manifest(tmp_path, [])
    before = set(tmp_path.iterdir())
    with pytest.raises(KeyboardInterrupt):
        write_manifest(tmp_path, interrupted())
    assert json.loads(path.read_text())["pictures"] == []
    assert set(tmp_path.iterdir()) == before


def test_a_sheet_shows_each_picture_in_order_and_survives_a_lost_one(tmp_path):
    Image.new("RGB", (64, 64), "red").save(tmp_path / "a.png")
    Image.new("RGB", (512, 256), "blue").save(tmp_path / "b.png")
    (tmp_path / "broken.png").write_bytes(b"not a picture")
    files = ["a.png", None, "deleted.png", "broken.png", "b.png"]
    [path] = write_contact_sheets(tmp_path, (ManifestEntry(1, file, MARKUP + "\n", 1) for file in files), set())
    with Image.open(path) as sheet:
        assert sheet.getpixel((sheet.width // 4, sheet.height // 4)) == pytest.approx((255, 0, 0), abs=8)
        assert sheet.getpixel((sheet.width * 3 // 4, sheet.height * 3 // 4)) == pytest.approx((0, 0, 255), abs=8)


def test_a_long_run_is_paged_as_it_is_read_and_old_pages_go(tmp_path):
    Image.new("RGB", (8, 8)).save(tmp_path / "a.png")

    def entries():
        yield from [ManifestEntry(1, "a.png", "a", 1)] * PICTURES_A_SHEET
        assert (tmp_path / "contact-sheet.jpg").exists()
        yield ManifestEntry(1, "a.png", "a", 1)

    paths = write_contact_sheets(tmp_path, entries(), set())
    assert [path.name for path in paths] == ["contact-sheet.jpg", "contact-sheet-2.jpg"]
    (tmp_path / "contact-sheet-mine.jpg").touch()
    write_contact_sheets(tmp_path, [ManifestEntry(1, "a.png", "a", 1)], earlier_sheets(tmp_path))
    assert sorted(path.name for path in tmp_path.glob("*.jpg")) == ["contact-sheet-mine.jpg", "contact-sheet.jpg"]


def test_a_sheet_shows_jpeg_webp_and_cut_outs_and_is_drawn_again_only_if_it_would_differ(tmp_path):
    Image.new("RGB", (1200, 630), "red").save(tmp_path / "a.jpg")
    Image.new("RGBA", (64, 64), (0, 0, 255, 0)).save(tmp_path / "b.webp", lossless=True, exact=True)

    def written(colour):
        entries = [ManifestEntry(1, file, "a", 1, columns={"Colour": colour}) for file in ("a.jpg", "b.webp")]
        [path] = write_contact_sheets(tmp_path, entries, earlier_sheets(tmp_path))
        with Image.open(path) as sheet:
            return path.stat().st_ino, sheet.copy()

    inode, first = written("red")
    assert first.getpixel((138, 138)) == pytest.approx((255, 0, 0), abs=8)
    assert first.getpixel((404, 138)) == pytest.approx((128, 128, 128), abs=8)
    assert written("red")[0] == inode
    assert written("green")[1] != first
    Image.new("RGB", (64, 64), "blue").save(tmp_path / "a.jpg")
    assert written("green")[1].getpixel((138, 138)) == pytest.approx((0, 0, 255), abs=8)
