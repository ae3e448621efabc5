"""Times the picture library through a real server's HTTP routes.

    python benchmarks/library.py 10000 100000 [--keep FOLDER]

Each gallery is one folder of small PNG files with the metadata that the server writes. Every prompt is different and
has about 330 characters, of which the last 130 are a style that all share. The files are in the system's cache.
"""

from __future__ import annotations

import argparse
import itertools
import random
import shutil
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime, timedelta
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import requests
from PIL import Image

from sdnet.pictures import Parameters, encode_picture

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from support.server import Server
from support.workers import wait_until

WORDS = """
    red green golden misty ancient tiny wooden quiet stormy frozen lighthouse harbour forest castle teapot fox
    portrait street market garden mountain river bicycle window lantern beside under with near at dawn dusk 東京 夜景
""".split()  # noqa: SIM905
STYLE = (
    "highly detailed, sharp focus, cinematic lighting, award winning photograph, natural colours, "
    "35mm film grain, shallow depth"
)
SEARCHES = {
    "everything": {},
    "a rare word": {"q": "zeppelin"},
    "two common words": {"q": "Fox castle"},
    "a phrase": {"q": '"red fox"'},
    "CJK": {"q": "夜景"},
    "a seed": {"q": "4321"},
    "a model and a month": {"model": "klein", "since": "2026-01-01", "until": "2026-01-31"},
    "a pasted style": {"q": STYLE},
    # Every picture has them all, at the very end of its prompt, so none is ruled out early.
    "the worst: 12 words": {"q": " ".join(STYLE.split()[-12:])},
}
SCREEN = 24  # thumbnails
IDLE_SECONDS = 10
_turns = itertools.count(1)


def write_picture(folder: Path, number: int, image: Image.Image) -> Path:
    chance = random.Random(number)
    rare = " zeppelin" if number % 1000 == 7 else ""
    prompt = f"{' '.join(chance.choices(WORDS, k=30))}{rare}, {STYLE}"
    model = chance.choice(["klein", "dreamy", "sdxl"])
    settings = {"Steps": 20, "Sampler": "Euler", "CFG scale": 7, "Seed": number, "Size": "1024x1024", "Model": model}
    options = {"prompt": prompt, "model": model, "seed": number, "steps": 20, "width": 1024, "height": 1024}
    files = {"model": [{"name": f"{model}.safetensors", "fingerprint": "0" * 64, "bytes": 4 << 30}]}
    record = {"options": options, "files": files, "pictures": {}}
    made = datetime(2026, 1, 1) + timedelta(minutes=number)
    path = folder / f"{made:%Y%m%d-%H%M%S-%f}-{number}.png"
    path.write_bytes(encode_picture(image, parameters=Parameters(prompt, "blurry", settings), record=record))
    return path


def photo(side: int) -> Image.Image:
    """Smooth shapes with grain, which compress about as well as a drawn picture."""
    chance = np.random.default_rng(0)
    shapes = Image.fromarray(chance.integers(0, 240, (16, 16, 3), np.uint8)).resize((side, side))
    return Image.fromarray(np.asarray(shapes) + chance.integers(0, 12, (side, side, 3), np.uint8))


def seconds(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def listing(server: Server, **filters: Any) -> Any:
    answer = server.get("/page/gallery", params={"count": 100, **filters})
    answer.raise_for_status()
    return answer.json()


def search(server: Server, filters: dict[str, str]) -> float:
    """Each has another number of spaces after its words, so that no answer comes from the server's cache."""
    return seconds(lambda: listing(server, **filters | {"q": filters.get("q", "") + " " * next(_turns)}))


def report(what: str, times: list[float]) -> None:
    print(f"  {what:44} median {statistics.median(times) * 1000:6.0f} ms, slowest {max(times) * 1000:6.0f} ms")


def first_start(server: Server, count: int) -> None:
    started = time.perf_counter()
    wait_until(lambda: listing(server)["total"])
    print(f"  the newest pictures are listed after {time.perf_counter() - started:.1f} s")
    times = []
    while server.state()["indexing"]:
        times.append(search(server, SEARCHES["the worst: 12 words"]))
        time.sleep(count / 50_000)
    print(f"  all are indexed after {time.perf_counter() - started:.1f} s")
    assert listing(server)["total"] == count
    report("the worst search, while indexing", times or [0])


def searches(server: Server) -> None:
    for name, filters in SEARCHES.items():
        found = listing(server, **filters)["total"]
        report(f"{name} ({found:,} found)", [search(server, filters) for _ in range(5)])
    report("the models and folders", [seconds(lambda: server.get("/page/gallery/facets")) for _ in range(3)])


def idle(server: Server) -> None:
    process = psutil.Process(server.process.pid)
    process.cpu_percent()
    time.sleep(IDLE_SECONDS)
    print(f"  idle: {process.cpu_percent():.1f}% of a core, {process.memory_info().rss >> 20} MiB")


def changes(server: Server, count: int) -> None:
    large = photo(1024)
    added = [write_picture(server.gallery, count, large)]
    try:
        waited = seconds(lambda: wait_until(lambda: listing(server, count=0)["total"] > count))
        print(f"  a file from another program is listed after {waited:.1f} s")
        added += [write_picture(server.gallery, count + number, large) for number in range(1, SCREEN)]
        wait_until(lambda: listing(server, count=0)["total"] == count + SCREEN)
        thumbnails(server)
    finally:
        for path in added:
            path.unlink()
    keys = [each["key"] for each in listing(server, offset=SCREEN, count=1000)["pictures"]]
    for action in ("delete", "restore"):
        started = time.perf_counter()
        assert server.post(f"/page/gallery/{action}", {"keys": keys}).json()["done"] == keys
        print(f"  {action} {len(keys):,}: {time.perf_counter() - started:.2f} s")


def thumbnails(server: Server) -> None:
    def fetch(picture: Any) -> None:
        with requests.Session() as session:
            session.trust_env = False
            session.get(f"{server.url}/page/gallery/{picture['key']}/thumbnail").raise_for_status()

    pictures = listing(server, count=SCREEN)["pictures"]
    with ThreadPoolExecutor(6) as browser:
        first, again = (seconds(lambda: list(browser.map(fetch, pictures))) for _ in range(2))
    print(f"  {SCREEN} thumbnails of 1024x1024: {first:.2f} s, and {again:.2f} s for the next browser")


def draw(server: Server, steps: int = 1, save: bool = False) -> float:
    request = {"prompt": "a fox", "width": 64, "height": 64, "steps": steps, "save_images": save}
    return seconds(lambda: server.post("/sdapi/v1/txt2img", request).raise_for_status())


def drawing_while_indexing(gallery: Path, home: Path) -> None:
    """The demo model's steps are so short that the server's own threads decide their speed."""
    for what, folder in (("with an empty gallery", None), ("while indexing", gallery)):
        with Server(gallery=folder, env={"SDNET_HOME": str(home)}) as server:
            draw(server)
            times = [draw(server, steps=20) for _ in range(5)]
            if folder is None or server.state()["indexing"]:
                report(f"drawing 20 steps {what}", times)


def saving(server: Server) -> None:
    """What the gallery adds to a request: naming the picture, saving it and indexing it."""
    before = set(server.gallery.iterdir())
    draw(server, save=True)
    report("drawing a tiny picture, not saved", [draw(server) for _ in range(9)])
    report("drawing a tiny picture, saved", [draw(server, save=True) for _ in range(9)])
    for path in set(server.gallery.iterdir()) - before:
        path.unlink()


def fill(gallery: Path, count: int) -> None:
    if gallery.is_dir() and len(list(gallery.glob("*.png"))) == count:
        return
    shutil.rmtree(gallery, ignore_errors=True)
    gallery.mkdir(parents=True)
    small = photo(32)
    for number in range(count):
        write_picture(gallery, number, small)


def measure(gallery: Path, count: int, home: Path) -> None:
    print(f"{count:,} pictures")
    env = {"SDNET_HOME": str(home)}
    with Server(gallery=gallery, env=env) as server:
        first_start(server, count)
    print(f"  the index has {sum(path.stat().st_size for path in home.glob('index/*/*')) >> 20} MiB")
    started = time.perf_counter()
    with Server(gallery=gallery, env=env) as server:
        assert listing(server)["total"] == count
        print(f"  after a restart, all are listed {time.perf_counter() - started:.1f} s after the command")
        searches(server)
        idle(server)
        changes(server, count)
        saving(server)
    shutil.rmtree(home / "index")
    drawing_while_indexing(gallery, home)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("counts", type=int, nargs="+")
    parser.add_argument("--keep", type=Path, metavar="FOLDER", help="keep the galleries there for the next run")
    args = parser.parse_args()
    for count in args.counts:
        with tempfile.TemporaryDirectory(prefix="sdnet-library-") as scratch:
            gallery = (args.keep or Path(scratch)) / f"sdnet-gallery-{count}"
            fill(gallery, count)
            measure(gallery, count, Path(scratch) / "home")


if __name__ == "__main__":
    main()
