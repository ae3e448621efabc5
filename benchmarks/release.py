#!/usr/bin/env python3
"""This checkout beside an earlier release: pictures, speed, and each side's workers under the other's coordinator.

    release.py e26d022 [--device cpu] [--type f32] [--model sd15.safetensors]

The release is a commit of this repository, or a folder that holds its files. Kernels are not timed, so both sides
choose the same ones. Exits with 1 if any picture differs by a byte.
"""

import argparse
import hashlib
import json
import os
import statistics
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
# Those that every release has.
SAMPLERS = "euler euler_a heun lms dpm2 dpm2_a dpm++2m dpm++2m_sde dpm++2s_a dpm++sde ddim ddim_trailing lcm tcd"
PACKAGES = ("proto", "kernels", "worker", "coordinator")
sys.path.insert(0, str(ROOT / "tests"))


def coordinate(addresses):
    """Runs under either release, through the public API alone. It draws each line of options that it is sent."""
    from sdnet import Options, Pipeline, __path__

    assert str(Path(__path__[0]).parent) in os.environ["PYTHONPATH"], "another sdnet is in the way"
    with Pipeline(addresses, discover=False) as pipeline:
        for line in sys.stdin:
            result = pipeline.generate(Options.from_dict(json.loads(line)))
            print(json.dumps([hashlib.sha256(result.image.tobytes()).hexdigest(), result.seconds]), flush=True)


def write_cases(folder):
    from PIL import Image

    from sdnet.families import load_model
    from support import small_models

    outline, start, mask = str(ROOT / "docs/demo-outline.png"), str(folder / "start.png"), str(folder / "mask.png")
    Image.open(ROOT / "docs/demo.png").convert("RGB").resize((128, 128)).save(start)
    Image.linear_gradient("L").resize((128, 128)).save(mask)
    files = {
        name: str(small_models.write_checkpoint(folder / f"{name}.safetensors", name))
        for name in ("sd1", "sd2", "sdxl")
    }
    inpainting = str(small_models.write_checkpoint(folder / "inpaint.safetensors", inpainting=True))
    nets = {name: str(small_models.write_controlnet(folder / f"net-{name}", name)) for name in ("sd1", "sdxl")}
    pooled = str(small_models.write_controlnet(folder / "pooled", seed=2, pooled=True))
    small_models.write_embedding(folder / "inversions/inky.safetensors", load_model("demo"))
    masked = {"init_img": start, "mask": mask}

    def controlled(*names, **others):
        return {"control_net": list(names), "control_image": [outline] * len(names), **others}

    two = controlled("demo", "demo", control_strength=[0.7, 0.4], control_end=[1, 0.5])
    cases = {
        "demo": {},
        "SD 1": {"model": files["sd1"], "clip_skip": 2, "prompt": "a (red:1.3) house BREAK at dusk"},
        "SD 2, prediction found": {"model": files["sd2"], "width": 64, "height": 64},
        "SD 2, v": {"model": files["sd2"], "width": 64, "height": 64, "prediction": "v"},
        "SDXL": {"model": files["sdxl"], "scheduler": "ays"},
        "SDXL with a ControlNet": controlled(nets["sdxl"], model=files["sdxl"]),
        "SDXL, ControlNet apart": controlled(nets["sdxl"], model=files["sdxl"], place="a,controlnet=b"),
        "LoRA": {"lora": str(small_models.write_lora(folder / "lora.safetensors", load_model("demo")))},
        "textual inversion": {"prompt": "inky house", "embd_dir": str(folder / "inversions")},
        "img2img": {"init_img": start},
        "masked": masked,
        "inpainting model": {"model": inpainting, **masked},
        "inpainting model, ControlNet": controlled(nets["sd1"], model=inpainting, **masked),
        "hires, latent": {"hires": True, "hires_scale": 1.5},
        "hires, Lanczos": {"hires": True, "hires_scale": 1.5, "hires_upscaler": "Lanczos", **controlled("demo")},
        "VAE in tiles": {"vae_tiling": True, "init_img": start},
        "no guidance": {"cfg_scale": 1, **two},
        "pooled ControlNet": controlled(pooled, nets["sd1"], model=files["sd1"]),
        "pooled ControlNet, mixed": controlled(pooled, nets["sd1"], model=files["sd1"], place="a,controlnet2=b"),
    }
    for place in ("a", "a,controlnet=b", "a,controlnet1=b", "a+b", "a,controlnet=a+b", "a,unet=a+b,controlnet2=b"):
        cases[f"two ControlNets, {place}"] = {**two, "place": place}
    return cases | {f"sampler {name}": {"sampler": name} for name in SAMPLERS.split()}


def main():
    from support.trials import fresh_home
    from support.workers import KEY, Worker, start_workers

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("release")
    parser.add_argument("--device", default="opencl")
    parser.add_argument("--type", default="auto")
    parser.add_argument("--model", action="append", default=[], help="a full-size checkpoint to compare and time too")
    parser.add_argument("--steps", type=int, default=4)
    parser.add_argument("--side", type=int, default=512, help="of the full-size pictures")
    parser.add_argument("--rounds", type=int, default=9, help="of the timed pictures")
    args = parser.parse_args()
    os.environ.update(SDNET_PROBE_SECONDS="0", SDNET_INTERFACE="127.0.0.1", SDNET_KEY=KEY)
    with ExitStack() as stack:
        stack.enter_context(fresh_home())
        folder, old = Path(stack.enter_context(tempfile.TemporaryDirectory())), Path(args.release)
        if not old.is_dir():
            archive = subprocess.run(
                ["git", "archive", args.release, *PACKAGES], cwd=ROOT, check=True, capture_output=True
            )
            subprocess.run(["tar", "-x", "-C", old := folder], input=archive.stdout, check=True)
        paths, inherited = {}, os.environ.get("PYTHONPATH", "").split(os.pathsep)
        for side, root in (("old", old), ("new", ROOT)):
            paths[side] = {
                "PYTHONPATH": os.pathsep.join([*(str(root.resolve() / each) for each in PACKAGES), *inherited])
            }
        workers = {
            side: [Worker(args.device, name, args=["-t", 1], env=env) for name in "ab"] for side, env in paths.items()
        }
        stack.enter_context(start_workers(*workers["old"], *workers["new"]))
        pairs = {}
        for coordinator, env in paths.items():
            for side, own in workers.items():
                command = [sys.executable, "-P", __file__, "--coordinate", *(worker.address for worker in own)]
                pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
                pairs[coordinator, side] = stack.enter_context(subprocess.Popen(command, env=os.environ | env, **pipes))

        def draw(pair, options):
            usual = {"prompt": "a red house", "model": "demo", "steps": args.steps, "type": args.type, "place": "a"}
            print(json.dumps(usual | options), file=pairs[pair].stdin)
            return json.loads(pairs[pair].stdout.readline())

        full = {Path(path).name: {"model": path, "width": args.side, "height": args.side} for path in args.model}
        cases, differing = write_cases(folder) | full, 0
        print("Against the old coordinator on old workers: old on new, new on old, new on new")
        for name, options in cases.items():
            expected, *others = (draw(pair, options)[0] for pair in pairs)
            differing += others != [expected] * 3
            print(f"{name:<44}", *("same   " if each == expected else "DIFFERS" for each in others), flush=True)
        print(f"{len(cases) - differing} of {len(cases)} are byte-identical")
        for name in ("demo", "SDXL with a ControlNet"):  # only this checkout's coordinator can cut by layers
            cut = cases[name] | {"place": "a,unet=a+b", "split": "layers"}
            same = len({draw(("new", side), cut)[0] for side in paths}) == 1
            differing += not same
            print(f"{name + ', by layers':<44}", "the same on old workers" if same else "DIFFERS on old workers")
        print(f"\nA warm picture, the median of {args.rounds}")
        for name in ("demo", "two ControlNets, a", "two ControlNets, a,controlnet=b", "two ControlNets, a+b", *full):
            turns = [[draw((side, side), cases[name])[1] for side in paths] for _ in range(args.rounds + 1)]
            before, now = map(statistics.median, zip(*turns[1:], strict=True))
            print(f"{name:<44}{before * 1e3:9.1f} ms then, {now * 1e3:9.1f} ms now ({now / before:.2f}x)", flush=True)
    return bool(differing)


if __name__ == "__main__":
    sys.exit(coordinate(sys.argv[2:]) if sys.argv[1:2] == ["--coordinate"] else main())
