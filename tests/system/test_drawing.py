"""The Python API on the demo model, with real workers."""

import io
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from PIL import Image

import sdnet
from sdnet import Cancellation, Cancelled, Control, Events, Lora, Options, Pipeline, SdnetError
from sdnet.families import load_model
from sdnet.pictures import Parameters, encode_picture
from support import small_models
from support.pixels import pixels, psnr
from support.workers import wait_until


class Heard(Events):
    def __init__(self):
        self.steps, self.pictures, self.decisions = [], [], []

    def step(self, step):
        self.steps.append(step)

    def picture(self, picture):
        self.pictures.append(picture)

    def decision(self, worker, text, warning=False):
        self.decisions.append(text)


def same(a, b):
    return a.image.tobytes() == b.image.tobytes()


def left_half():
    mask = Image.new("L", (128, 128))
    mask.paste(255, (0, 0, 64, 128))
    return mask


@pytest.fixture(scope="module")
def house(draw):
    return draw()


def test_a_second_picture_uploads_no_weights(draw, house):
    again = draw()
    assert same(again, house)
    assert again.statistics["weight_bytes_sent"] == 0 and again.statistics["bytes_sent"] < 200_000


def test_a_batch_holds_the_pictures_of_its_seeds(draw, house, tmp_path):
    heard = Heard()
    batch = draw(heard, seed=41, batch_count=2, output=tmp_path / "new" / "out.png")
    assert [(p.seed, p.path.name) for p in heard.pictures] == [(41, "out.png"), (42, "out_2.png")]
    assert batch.pictures[1].path.read_bytes() == house.pictures[0].png()
    assert [(s.picture, s.done, s.total) for s in heard.steps] == [(p, d, 4) for p in (0, 1) for d in (1, 2, 3, 4)]
    assert psnr(heard.steps[-1].preview(), house.image.resize((16, 16), Image.Resampling.BOX)) > 12


def test_a_long_batch_keeps_its_pictures_on_disk(draw, tmp_path):
    batch = draw(steps=1, batch_count=17, width=64, height=64, output=tmp_path / "%02d.png")
    assert sorted(path.name for path in tmp_path.iterdir()) == [f"{n:02d}.png" for n in range(17)]
    assert same(batch.pictures[3], draw(steps=1, width=64, height=64, seed=45))


def test_a_random_seed_is_reported(draw):
    first, second = draw(seed=-1), draw(seed=-1)
    assert first.options.seed != second.options.seed
    assert same(draw(seed=first.report()["seed"]), first)


def test_guidance_of_one_halves_the_traffic(draw, house):
    assert draw(cfg_scale=1).statistics["bytes_received"] < house.statistics["bytes_received"] - 4 * 16 * 16 * 4 * 4


def test_loras_cost_only_their_own_bytes_and_leave_no_trace(draw, house, tmp_path):
    path = small_models.write_lora(tmp_path / "loras/My Style.safetensors", load_model("demo"))
    strong = draw(lora=Lora(path, 0.8))
    assert 0 < strong.statistics["weight_bytes_sent"] <= path.stat().st_size
    weak = draw(lora=Lora(path, 0.3))
    assert weak.statistics["weight_bytes_sent"] == 0
    assert psnr(strong.image, house.image) < psnr(weak.image, house.image) < 60
    assert same(draw(prompt=f"{house.options.prompt}<lora:my style:0.8>", lora_model_dir=path.parent), strong)
    assert same(draw(), house)
    small_models.write_lora(path, load_model("demo"), seed=1)
    assert not same(draw(lora=Lora(path, 0.8)), strong), "a LoRA that was trained further is read again"


def test_a_few_step_lora_brings_its_preset(pipeline, tmp_path):
    path = small_models.write_lora(tmp_path / "Hyper-SD15-2steps-lora.safetensors", load_model("demo"))
    settled = pipeline.prepare(Options(model="demo", lora=[path])).options
    assert (settled.sampling_method, settled.steps, settled.cfg_scale) == ("ddim_trailing", 2, 1)
    assert pipeline.prepare(Options(model="demo", lora=[path], preset="none")).options.steps == 20


def test_a_mask_keeps_its_black_part_exactly(draw, house):
    night = draw(prompt="a blue boat in the sea at night", init_img=house.image, mask=left_half(), strength=1)
    difference = np.abs(pixels(night.image) - pixels(house.image))
    assert difference[:, 64:].max() == 0 and difference[:, :64].mean() > 5


def test_strength_zero_only_passes_through_the_vae(draw, house):
    kept = draw(init_img=house.image, strength=0)
    assert kept.step_seconds == () and psnr(kept.image, house.image) > 28


def test_a_camera_picture_is_turned_upright_and_scaled_down(pipeline, house):
    file, exif = io.BytesIO(), Image.Exif()
    exif[0x0112] = 6
    house.image.resize((1600, 900)).save(file, "JPEG", exif=exif)
    settled = pipeline.prepare(Options(model="demo", init_img=file.getvalue())).options
    assert (settled.width, settled.height) == settled.init_img.size == (96, 168)
    settled = pipeline.prepare(Options(model="demo", init_img=file.getvalue(), width=144)).options
    assert (settled.width, settled.height) == (144, 256)


@pytest.mark.parametrize("upscaler", ["Latent (bicubic)", "Lanczos"])
def test_hires_fix_enlarges_the_same_scene(draw, house, upscaler):
    large = draw(hires_scale=1.5, hires_steps=2, hires_denoising_strength=0.3, hires_upscaler=upscaler)
    assert large.image.size == (192, 192) and len(large.step_seconds) == 6
    assert psnr(large.image.resize((128, 128)), house.image) > 20


def test_a_tiled_vae_gives_nearly_the_same_picture(draw):
    wide = {"width": 320, "height": 128, "steps": 2}
    tiled = draw(vae_tiling=True, **wide)
    assert "tiles" in tiled.statistics["workers"]["desk"]["measures"][0]
    assert 20 < psnr(tiled.image, draw(**wide).image) < 100


def test_the_prediction_of_an_sd2_file_is_found_once(draw, tmp_path, monkeypatch):
    monkeypatch.setattr("sdnet.families.sd.model.V_SIZE", 96)  # 768 would take long
    state = small_models.checkpoint_tensors("sd2")
    # A v-predicting UNet answers the flat test input with a strongly negative mean.
    for name, bias, height, width in (("eps", 0.5, 64, 64), ("v", -3, None, 96)):
        state["model.diffusion_model.out.2.bias"] = np.full(4, bias, np.float16)
        path, first, second = small_models.save(tmp_path / f"{bias}.safetensors", state), Heard(), Heard()
        found = draw(first, model=path, width=width, height=height)
        assert same(found, draw(model=path, prediction=name, width=width, height=width))
        assert same(found, draw(second, model=path, width=width, height=height))
        assert [sum("one UNet run" in text for text in heard.decisions) for heard in (first, second)] == [1, 0]


def test_a_saved_picture_is_drawn_again_without_its_inputs(draw, pipeline, house, tmp_path):
    house.image.resize((300, 200)).save(tmp_path / "start.jpg")
    left_half().resize((150, 100)).save(tmp_path / "mask.png")
    lora = small_models.write_lora(tmp_path / "style.safetensors", load_model("demo"))
    control = Control("demo", tmp_path / "start.jpg", 0.7, end=0.8, canny=True)
    common = {"prompt": "a (red:1.3) café 家\nBREAK Steps: 1", "negative_prompt": "night", "controls": [control]}
    common |= {"lora": [Lora(lora, 0.2)], "seed": -1, "rng": "cuda", "sampler": "Euler a", "width": 128, "height": 128}
    inpainted = draw(init_img=tmp_path / "start.jpg", mask=tmp_path / "mask.png", mask_blur=2.5, **common)
    enlarged = draw(hires_scale=1.5, hires_steps=1, **common)
    (tmp_path / "start.jpg").unlink()
    (tmp_path / "mask.png").unlink()
    for saved in (inpainted.pictures[0].png(), enlarged.pictures[0].png()):
        again = pipeline.generate(sdnet.options_from_picture(saved), place="desk")
        assert again.pictures[0].png() == saved


def test_the_a1111_text_alone_draws_the_picture_again(draw, pipeline):
    drawn = draw(sampler="DPM++ 2M", negative_prompt="night", clip_skip=2, hires_scale=1.5, hires_steps=1, seed=3)
    foreign = encode_picture(drawn.image, parameters=Parameters.parse(drawn.pictures[0].parameters))
    assert same(pipeline.generate(sdnet.options_from_picture(foreign, {"type": "f32", "place": "desk"})), drawn)


def test_metadata_can_be_left_out(draw):
    assert Image.open(io.BytesIO(draw(disable_image_metadata=True).pictures[0].png())).info == {}


def test_threads_share_a_pipeline(draw):
    jobs = [{"seed": seed, "place": place, "steps": 2} for seed in (1, 2) for place in ("desk", "phone")]
    with ThreadPoolExecutor(len(jobs)) as pool:
        together = list(pool.map(lambda job: draw(**job), jobs))
    assert all(same(result, draw(**job)) for result, job in zip(together, jobs, strict=True))


def test_cancelling_stops_the_worker_and_spoils_nothing(pipeline, draw, house):
    heard, cancellation = Heard(), Cancellation()
    threading.Thread(target=lambda: (wait_until(lambda: heard.steps), cancellation.cancel())).start()
    with pytest.raises(Cancelled):
        pipeline.generate(house.options.updated({"steps": 1000}), heard, cancellation=cancellation)
    assert len(heard.steps) < 1000
    wait_until(lambda: not any(worker.status().queued for worker in pipeline.cluster.roster.workers()))
    with pytest.raises(Cancelled):
        pipeline.generate(house.options, cancellation=cancellation)
    assert same(draw(), house)


def test_a_closed_pipeline_leaves_a_borrowed_cluster_open(pipeline, draw, house):
    with Pipeline(cluster=pipeline.cluster) as borrower:
        pass
    with pytest.raises(SdnetError, match="closed"):
        borrower.generate(house.options)
    assert same(draw(), house)


def test_a_picture_that_cannot_be_saved_is_rescued(draw, house, tmp_path, shared_home):
    class Sabotage(Events):
        def step(self, step):
            shutil.rmtree(tmp_path / "drive", ignore_errors=True)
            (tmp_path / "drive").touch()

    (tmp_path / "drive").mkdir()
    with pytest.raises(SdnetError, match=r"cannot be written.*saved as") as failure:
        draw(Sabotage(), output=tmp_path / "drive/out.png")
    (rescued,) = (shared_home / "rescued").iterdir()
    assert str(rescued) in str(failure.value) and psnr(rescued, house.image) == np.inf
