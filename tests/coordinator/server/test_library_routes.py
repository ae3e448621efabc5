"""The library over HTTP, with pictures that the page and the command line have really drawn."""

import io
import json
import shutil
import signal
import uuid
import zipfile

import psutil
import pytest
from PIL import Image

from sdnet.cli.main import main
from support.library import write
from support.server import Server
from support.workers import KEY, has_ended, wait_until

SMALL = {"prompt": "a red house", "width": 64, "height": 64, "steps": 1, "seed": 1}


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    return tmp_path_factory.mktemp("photos")


@pytest.fixture(scope="module")
def home(tmp_path_factory, photos):
    home = tmp_path_factory.mktemp("home")
    (home / "defaults.toml").write_text(f"format = 'jpeg'\n[serve]\nlibrary = ['{photos}', '{photos}/unplugged']")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SDNET_HOME", str(home))
        patch.setenv("SDNET_KEY", KEY)
        yield home


@pytest.fixture(scope="module")
def server(worker, home):
    with Server("--type", "f32", workers=[worker]) as running:
        yield running


def listing(server, **filters):
    return server.get("/page/gallery", params={"count": 100, **filters}).json()


def picture(server, path, **filters):
    return wait_until(lambda: [each for each in listing(server, **filters)["pictures"] if each["path"] == path])[0]


def draw(server, job):
    answer = server.post("/page/jobs", {"id": str(uuid.uuid4()), "jobs": [job]})
    assert answer.ok, answer.text
    state = wait_until(lambda: (state := server.state())["jobs"] == [] and state, 120)
    assert not state["failures"]
    return state["newest"]


def source(server, key):
    found = server.get(f"/page/gallery/{key}/parameters").json()["source"]
    return found and (found["key"], found["relation"])


def test_a_library_that_is_not_there_is_warned_of(server):
    assert "unplugged does not exist" in server.log()


def test_the_pages_pictures_lead_to_their_source(server):
    first = draw(server, SMALL)
    other = draw(server, SMALL | {"cfg-scale": 3})
    job = server.post(f"/page/gallery/{first}/settings").json()["job"]
    upload = server.post(f"/page/gallery/{first}/upload").json()
    mask = {"file": server.post(f"/page/gallery/{other}/upload").json()}
    jobs = {
        "variation": job | {"subseed-strength": 0.3},
        "upscale": {"mode": "upscale", "upscale-model": "Lanczos", "upscale-scale": 2, "init-img": upload},
        "img2img": SMALL | {"prompt": "a tree", "width": 128, "init-img": upload},
        "inpaint": SMALL | {"seed": 2, "init-img": upload, "mask": mask},
    }
    made = {relation: draw(server, job) for relation, job in jobs.items()}
    assert [source(server, key) for key in made.values()] == [(first, relation) for relation in made]
    assert source(server, first) is None
    server.post("/page/gallery/delete", {"keys": [first]})
    assert source(server, made["upscale"]) == (first, "upscale")
    server.post("/page/gallery/purge", {"keys": [first]})
    assert [source(server, key) for key in made.values()] == [None] * 4


def test_the_command_lines_pictures_lead_to_the_right_one_of_their_namesakes(server, worker, photos, home):
    def run(command, *words, output):
        cluster = [f"--worker={worker.address}", "--no-defaults"]
        assert main([command, *map(str, words), "-o", str(photos / output), *cluster]) == 0

    first = photos / "a/output.png"
    run("generate", "an owl", "-m", "demo", "--type=f32", "-W64", "-H64", "--steps=1", "-s1", output="a/output.png")
    run("generate", "--from", first, "--subseed-strength=0.3", output="varied.webp")
    run("generate", "--from", first, "--init-img", first, "--steps=2", output="redrawn.png")
    run("upscale", first, "--upscale-model=Lanczos", "--upscale-scale=2", output="large.jpg")
    write(photos / "output.png", "an owl", size=(64, 64))
    picture(server, "output.png")
    key = picture(server, "a/output.png")["key"]
    made = [picture(server, name)["key"] for name in ("varied.webp", "redrawn.png", "large.jpg")]
    expected = [(key, "variation"), (key, "img2img"), (key, "upscale")]
    assert [source(server, each) for each in made] == expected
    shutil.rmtree(home / "inputs/v1/pictures")
    assert [source(server, each) for each in made] == expected
    assert server.post(f"/page/gallery/{made[0]}/settings").json()["job"]["subseed-strength"] == 0.3


@pytest.mark.parametrize("name", ["a #1 %.jpg", "é.webp"])
def test_another_tools_picture_is_shown_and_gives_its_settings(server, photos, name):
    path = write(photos / name, "a fox", 2**63 - 1, "absent", recorded=False, size=(2100, 30))
    found = picture(server, name, q="fox")
    url = f"/page/gallery/{found['key']}"
    assert found["seed"] == str(2**63 - 1) and server.get(url).content == path.read_bytes()
    sizes = [Image.open(io.BytesIO(server.get(f"{url}/{part}").content)).width for part in ("thumbnail", "view") * 2]
    assert sizes == [384, 2048] * 2 and server.post(f"{url}/upload").json()["width"] == 2100
    assert server.get(f"{url}/parameters").json()["has_settings"]
    answer = server.post(f"{url}/settings").json()
    assert (answer["job"]["prompt"], answer["job"]["model"]) == ("a fox", "demo")
    assert "absent, which is not on this server" in answer["notes"][0] and str(photos) not in str(answer)


def test_a_file_that_is_no_picture_is_never_a_page_and_can_be_deleted(server, photos):
    (photos / "page.png").write_text("<script>alert(1)</script>")
    found = picture(server, "page.png")
    url = f"/page/gallery/{found['key']}"
    assert found["damaged"] and server.get(url).headers["Content-Type"] == "application/octet-stream"
    assert server.get(f"{url}/parameters").json()["picture"] == found
    for refusal in (server.get(f"{url}/view"), server.post(f"{url}/settings"), server.post(f"{url}/upload")):
        assert refusal.status_code == 400 and str(photos) not in refusal.text
    assert server.post("/page/gallery/delete", {"keys": [found["key"]]}).json()["done"] == [found["key"]]
    assert picture(server, "page.png", deleted=1)["deleted"] and not (photos / "page.png").exists()


def test_a_listing_is_paged_selected_and_saved(server, photos):
    for number in range(7):
        write(photos / f"many/{number}.png", "a zebra", number)
    keys = wait_until(lambda: len(keys := server.get("/page/gallery/keys?q=zebra").json()["keys"]) == 7 and keys)
    around = listing(server, q="zebra", around=keys[4], count=3, since="", verdict="")
    assert (around["offset"], around["start"], [each["key"] for each in around["pictures"]]) == (4, 3, keys[3:6])
    assert listing(server, q="no such thing", around=keys[4])["offset"] is None
    assert server.get("/page/gallery?since=yesterday").status_code == 422
    url = server.post("/page/gallery/archives", {"keys": keys}).json()["url"]
    with zipfile.ZipFile(io.BytesIO(server.get(f"/{url}").content)) as archive:
        saved = {name: archive.read(name) for name in archive.namelist()}
    assert saved == {path.name: path.read_bytes() for path in (photos / "many").iterdir()}
    assert server.post("/page/gallery/archives", {"keys": [*keys, "gone"]}).status_code == 404


def test_a_redo_says_why_it_fails_and_ends_with_the_server(server, worker, photos, tmp_path):
    """It stops the server, so it is the last test."""
    jobs = tmp_path / "my jobs" / "jobs.csv"
    jobs.parent.mkdir()
    jobs.write_text("prompt,output\na mug,A.png\n")
    small = ["-m", "demo", "--type=f32", "-W64", "-H64", "--steps=1", f"--worker={worker.address}"]
    assert main(["farm", str(jobs), "-o", str(photos / "out"), *small]) == 0
    mug = picture(server, "A.png", verdict="none")
    url = f"/page/gallery/folders/{mug['folder']}/redo"
    assert "is rejected" in server.post(url).json()["detail"]
    server.post("/page/gallery/marks", {"keys": [mug["key"]], "verdict": "rejected"})
    wait_until(lambda: '"rejected"' in json.dumps(json.loads((photos / "out/manifest.json").read_text())["pictures"]))

    jobs.rename(tmp_path / "away")
    assert server.post(url).ok
    ended = wait_until(lambda: not (redo := server.state()["redo"])["running"] and redo)
    assert ended["failed"] and "The job file jobs.csv is gone" in ended["message"] and "/" not in ended["message"]

    (tmp_path / "away").rename(jobs)
    worker.process.send_signal(signal.SIGSTOP)  # so that the redo cannot end by itself
    try:
        assert [server.post(url).status_code for _ in range(2)] == [200, 503]
        [child] = [each for each in psutil.Process(server.process.pid).children() if "redo" in each.cmdline()]
        server.process.send_signal(signal.SIGINT)
        server.process.wait(60)
        assert has_ended(child)
    finally:
        worker.process.send_signal(signal.SIGCONT)
