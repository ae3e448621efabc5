"""OpenAI's images API, driven by the unmodified openai package."""

import base64
import io
import socket

import numpy as np
import openai
import pytest
from PIL import Image

from sdnet.pictures import Parameters, encode_picture
from support import small_transformers
from support.server import Server

PASSWORD = "a-long-password"
QUICK = {"steps": 2, "seed": 1}
PHOTO = Image.fromarray(np.random.default_rng(0).integers(0, 256, (64, 96, 3), np.uint8))


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    models = tmp_path_factory.mktemp("models")
    small_transformers.write_folder(models / "klein", "klein")
    options = ["--models-dir", models, "--api-auth", f"me:{PASSWORD}", "--place", "cpu", "--type", "f32", "-t", "1"]
    with Server(*options) as running:
        yield running


@pytest.fixture(scope="module")
def client(server):
    transport = openai.DefaultHttpxClient(trust_env=False)
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key=PASSWORD, http_client=transport, max_retries=0) as made:
        yield made


def opened(datum):
    return Image.open(io.BytesIO(base64.b64decode(datum.b64_json)))


def upload(picture):
    return "picture.png", encode_picture(picture), "image/png"


def test_models(client):
    assert [model.id for model in client.models.list()] == ["demo", "klein"]
    assert client.models.retrieve("demo").owned_by == "sdnet"
    with pytest.raises(openai.NotFoundError, match="no model"):
        client.models.retrieve("other")


def test_any_size_is_exact(client):
    [picture] = client.images.generate(prompt="a house", size="91x63", extra_body=QUICK).data
    assert opened(picture).size == (91, 63)


def test_generations_are_what_txt2img_draws(client, server):
    answer = client.images.generate(prompt="a {red|red} house", model="dall-e-3", n=2, size="96x64", extra_body=QUICK)
    body = {"prompt": "a red house", "width": 96, "height": 64, "batch_size": 2} | QUICK
    theirs = server.post("/sdapi/v1/txt2img", body, auth=("me", PASSWORD)).json()["images"]
    assert [opened(each).tobytes() for each in answer.data] == [
        Image.open(io.BytesIO(base64.b64decode(each))).tobytes() for each in theirs
    ]
    assert answer.data[0].revised_prompt == "a red house" and answer.warnings == []


def test_formats_and_links(client, server):
    settings = {"prompt": "a boat", "extra_body": QUICK, "size": "auto"}
    for kind in ("jpeg", "webp"):
        picture = opened(client.images.generate(**settings, output_format=kind, output_compression=50).data[0])
        assert (picture.format, picture.size) == (kind.upper(), (128, 128))
    [linked] = client.images.generate(**settings, response_format="url").data
    assert Image.open(io.BytesIO(server.session.get(linked.url).content)).size == (128, 128)
    assert server.session.get(linked.url.replace(".png", "x.png")).status_code == 404


def test_what_is_not_followed_is_named(client, server):
    extra = QUICK | {"s_noise": 2}
    answer = client.images.generate(prompt="a boat ADDCOL", size="64x64", quality="hd", style="vivid", extra_body=extra)
    assert all(name in " ".join(answer.warnings) for name in ("quality (hd)", "style (vivid)", "s_noise", "ADDCOL"))
    info = server.post("/sdapi/v1/txt2img", extra | {"width": 64}, auth=("me", PASSWORD)).json()["info"]
    assert "s_noise (2)" in info


@pytest.mark.parametrize("marked", ["mask", "image"])
def test_an_edit_repaints_only_what_is_transparent(client, marked):
    holed = PHOTO.convert("RGBA")
    holed.paste((0, 0, 0, 0), (64, 0, 96, 64))
    files = {"image": upload(PHOTO), "mask": upload(holed)} if marked == "mask" else {"image": upload(holed)}
    result = opened(client.images.edit(prompt="a red house", **files, extra_body=QUICK).data[0])
    assert (result.mode, result.size) == ("RGB", PHOTO.size)
    change = np.abs(np.asarray(result, int) - np.asarray(PHOTO))
    assert not change[:, :48].any() and change[:, 72:].mean() > 20


def data_url(picture):
    return "data:image/png;base64," + base64.b64encode(encode_picture(picture)).decode()


def test_an_edit_in_json_is_the_same_as_in_a_form(client):
    holed = PHOTO.convert("RGBA")
    holed.paste((0, 0, 0, 0), (64, 0, 96, 64))

    def edit(extra=None, **pictures):
        answer = client.images.edit(prompt="a red house", **pictures, extra_body=QUICK | (extra or {}))
        assert answer.warnings == []
        return opened(answer.data[0]).tobytes()

    images = [{"image_url": data_url(PHOTO)}]
    as_form = edit(image=upload(PHOTO), mask=upload(holed))
    assert edit({"mask": {"image_url": data_url(holed)}}, images=images, n=None) == as_form
    assert edit(images=images, mask=upload(holed)) == as_form
    assert edit({"image": data_url(PHOTO), "mask": {"image_url": {"url": data_url(holed)}}}) == as_form


def test_an_edit_fetches_no_address(client):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        link = {"image_url": f"http://127.0.0.1:{listener.getsockname()[1]}/a.png"}
        for body in ({"images": [link]}, {"images": [{"image_url": data_url(PHOTO)}], "mask": link}):
            with pytest.raises(openai.BadRequestError, match="fetches no address; send the picture itself"):
                client.images.edit(prompt="a boat", extra_body=body)
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ({}, "an edit needs its picture"),
        ({"images": [{"file_id": "file-1"}]}, "cannot use a file_id"),
        ({"images": [{}]}, "images.0: Value error, a picture must look like"),
        ({"images": [{"image_url": "data:image/png;base64,AAAA"}]}, "not a picture"),
        ({"images": [{"image_url": "data:image/svg+xml,<svg/>"}]}, "in base64"),
        ({"images": [{"image_url": data_url(PHOTO)}] * 12}, "at most 11"),
        ({"images": [[0] * 130_000]}, "over 120,000 values"),
    ],
)
def test_a_bad_edit_in_json_is_refused_in_openais_form(client, body, cause):
    with pytest.raises(openai.BadRequestError) as refusal:
        client.images.edit(prompt="a boat", extra_body=body)
    assert cause in refusal.value.body["message"] and refusal.value.type == "invalid_request_error"


def test_an_edit_with_no_mask(client):
    # Noise in a file looks like JSON's commas and brackets, of which a request may have only so many.
    large = Image.fromarray(np.random.default_rng(0).integers(0, 256, (2000, 2000, 3), np.uint8))
    result = opened(client.images.edit(prompt="a boat", image=upload(large), size="64x64", extra_body=QUICK).data[0])
    assert Parameters.parse(result.info["parameters"]).settings["Denoising strength"] == "0.75"
    two = [upload(PHOTO), upload(PHOTO)]
    result = opened(
        client.images.edit(prompt="a boat", image=two, model="klein", size="64x64", extra_body=QUICK).data[0]
    )
    assert '"ref-image":[{' in result.info["sdnet"] and '"init-img"' not in result.info["sdnet"]
    with pytest.raises(openai.BadRequestError, match="does not draw from reference pictures"):
        client.images.edit(prompt="a boat", image=two, extra_body=QUICK)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"model": "absent"}, "no model 'absent'"),
        ({"size": "big"}, "size"),
        ({"n": 0}, "n:"),
        ({"stream": True}, "stream"),
    ],
)
def test_errors_have_openais_form(client, change, cause):
    with pytest.raises(openai.BadRequestError) as refusal:
        client.images.generate(prompt="a boat", **change)
    assert cause in refusal.value.body["message"] and refusal.value.type == "invalid_request_error"


def test_the_key_is_the_servers_password(client):
    with pytest.raises(openai.AuthenticationError, match="--api-auth"):
        client.with_options(api_key="another").models.list()
    assert client.with_options(api_key=f"me:{PASSWORD}").models.list().data
