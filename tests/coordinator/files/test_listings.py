"""The addresses that people copy, and what their hosts list for them."""

from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sdnet.files.addresses import HubReference, read_address, stays_inside
from sdnet.files.download import download
from sdnet.files.errors import ModelError
from sdnet.files.listings import is_address, list_files
from support.hub import local_hub, sha256

VAE = "split_files/vae/a b.safetensors"


@pytest.fixture(scope="module")
def hub(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch, local_hub(patch, tmp_path_factory.mktemp("listings")) as hub:
        files = {VAE: b"vae", "../outside": b"no"} | {f"q{bits}.gguf": bytes(bits) for bits in range(2, 9)}
        hub.add("owner/name", files, licence="some-licence\x1b", gated=False)
        hub.add_civitai(7, 70, {"old.safetensors": b"old"}, "Ink\nwash", allowCommercialUse=[], allowNoCredit=False)
        hub.add_civitai(7, 71, {"new.safetensors": b"half", "../new.safetensors": b"single"})
        yield hub


@pytest.mark.parametrize(
    ("link", "revision", "file"),
    [
        ("https://huggingface.co/owner/name", "main", ""),
        (" hf.co/owner/name/ ", "main", ""),
        ("https://www.huggingface.co/owner/name/discussions/3#top", "main", ""),
        ("https://huggingface.co/owner/name/tree/v1.0", "v1.0", ""),
        ("https://hf.co/owner/name/tree/main/split_files/vae/", "main", "split_files/vae"),
        ("https://huggingface.co/owner/name/blob/main/split_files/vae/a%20b.safetensors", "main", VAE),
        ("http://huggingface.co/owner/name/resolve/main/q4.gguf?download=true", "main", "q4.gguf"),
        ("https://huggingface.co/owner/name/resolve/refs%2Fpr%2F2/q4.gguf", "refs/pr/2", "q4.gguf"),
        ("https://huggingface.co/owner/name/blob/refs/pr/2/q4.gguf", "refs/pr/2", "q4.gguf"),
        ("https://huggingface.co/owner/name?show_file_info=q4.gguf", "main", "q4.gguf"),
        ("owner/name@v2:q4.gguf", "v2", "q4.gguf"),
    ],
)
def test_a_hugging_face_link_is_listed_by_the_mirror(hub, link, revision, file):
    assert is_address(link) and read_address(link) == HubReference("owner/name", revision, file)
    listing = list_files(link)
    assert (listing.named, listing.page, listing.licence) == (file, "https://huggingface.co/owner/name", "some-licence")
    assert all(each.url.startswith(hub.url) for each in listing.files)


def test_a_mirror_that_lists_only_names_is_asked_for_its_tree(hub, monkeypatch):
    detailed = list_files("owner/name").files
    monkeypatch.setattr(hub, "details", False)
    assert list_files(f"{hub.url}/owner/name").files == detailed
    assert (detailed[0].size, detailed[0].sha256, len(detailed)) == (3, sha256(b"vae"), 8)


@pytest.mark.parametrize(
    ("link", "content"),
    [
        ("https://civitai.com/models/7/ink-wash", b"half"),
        ("civitai.red/models/7?modelVersionId=70", b"old"),
        ("https://civitai.com/api/download/models/70", b"old"),
        ("https://civitai.com/api/download/models/71?type=Model&format=SafeTensor&size=full&fp=fp32", b"single"),
        ("https://civitai.com/api/download/models/71?fileId=2", b"single"),
    ],
)
def test_a_civitai_link_names_a_file_with_its_hash_and_terms(hub, tmp_path, link, content):
    listing = list_files(link)
    [file] = (file for file in listing.files if file.name == listing.named)
    assert (file.size, file.sha256) == (len(content), sha256(content)) and "/" not in file.name
    assert listing.title.startswith("Ink wash v7") and listing.page.startswith("https://civitai.com/models/7?")
    assert "no commercial use; its maker must be credited" in listing.licence
    download(file, tmp_path / file.name)
    assert (tmp_path / file.name).read_bytes() == content


def test_a_plain_link_is_one_file_with_a_safe_name(hub):
    listing = list_files(hub.add_link("4x Sharp.pth", b"weights") + "?signature=secret")
    assert (listing.named, listing.files[0].size) == ("4x Sharp.pth", 7) and "secret" not in listing.page
    for stated, name in [("../../.profile", "profile"), ("é" * 300 + ".pt", "é" * 98 + ".pt")]:
        link = hub.add_link("get", {"Content-Disposition": f'attachment; filename="{stated}"'})
        assert list_files(link).named == name


@pytest.mark.parametrize(
    ("address", "message"),
    [
        ("https://huggingface.co/owner", "not a link to a model"),
        ("https://civitai.com/images/5", "not a link to a model"),
        ("https://civitai.com/api/download/models/71?fileId=9", "no file of the kind"),
        ("https://huggingface.co/owner/name/blob/main/q9.gguf", r"has no file q9\.gguf"),
        ("{store}/link/page", "is a web page"),
        ("{store}/link/loop", "redirects more than"),
        ("klein", "neither a link nor a hub id"),
    ],
)
def test_an_address_that_leads_to_no_model_is_refused(hub, address, message):
    hub.add_link("page", {"Content-Type": "text/html; charset=utf-8"})
    hub.add_link("loop", {"Location": "/link/loop"})
    with pytest.raises(ModelError, match=message):
        list_files(address.format(store=hub.store_url))


_PIECES = ["a", "/", "/..", "/%2e%2e", "/blob/main", "/tree/", "?show_file_info=", "models/7", "[", ":", "@", "\\", "#"]


@given(st.sampled_from(["https://", "hf.co/", "hf.co/a/b", "civitai.com/"]), st.lists(st.sampled_from(_PIECES)))
def test_a_link_is_read_or_refused_and_never_leaves_its_repository(start, pieces):
    with suppress(ModelError):
        if isinstance(found := read_address(start + "".join(pieces)), HubReference):
            assert all(map(stays_inside, filter(None, vars(found).values())))
