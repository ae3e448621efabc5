"""Reads the names of remote models: hub ids, and the links that people copy from Hugging Face and Civitai."""

from __future__ import annotations

import re
from dataclasses import dataclass, field
from urllib.parse import parse_qsl, unquote, urlsplit

from sdnet.files.errors import ModelError
from sdnet.files.hosts import CIVITAI, HUGGING_FACE, without_secrets

_WORD = r"\w(?:[\w.-]{0,94}\w)?"
_REFERENCE = re.compile(rf"({_WORD}/{_WORD})(?:@({_WORD}))?(?::(.+))?", re.ASCII)
_LINK = re.compile(r"(?i)(https?://|(?:www\.)?(?:huggingface\.co|hf\.co|civitai\.(?:com|red|green))/)\S.*")
_HUB_PATH = re.compile(r"/([^/]+/[^/]+)(?:/(?:tree|blob|resolve|raw)/(refs/pr/[0-9]+|[^/]+)(?:/(.+?))?|/.*)?/?")
_NOT_A_MODEL = re.compile(r"(/(?:datasets|spaces)/[^/]+/[^/]+)/(?:blob|resolve)/(.+)")
_CIVITAI_PATH = re.compile(
    r"/(?:(?:api/v1/)?models/([0-9]{1,10})|(?:api/download/models|(?:api/v1/)?model-versions)/([0-9]{1,10}))(?:/.*)?"
)


@dataclass(frozen=True)
class HubReference:
    """A hub id, which is OWNER/NAME with an optional @REVISION and an optional :FILE."""

    repository: str
    revision: str = "main"
    file: str = ""

    @staticmethod
    def parse(text: str) -> HubReference | None:
        match = _REFERENCE.fullmatch(text)
        if match is None or "--" in match[1] or (match[3] and not stays_inside(match[3])):
            return None
        return HubReference(match[1], match[2] or "main", match[3] or "")


@dataclass(frozen=True)
class CivitaiReference:
    """A link has the number of a model, of one of its versions, or both. Its query may choose a file."""

    model: int | None
    version: int | None
    query: dict[str, str] = field(repr=False)  # it may hold a token


def is_link(text: str) -> bool:
    return _LINK.fullmatch(text.strip()) is not None


def stays_inside(name: str) -> bool:
    """Whether a name from a host can be a path below a folder of ours."""
    return name.isprintable() and not set(name) & set("\\:") and not {"", ".", ".."} & set(name.split("/"))


def read_address(text: str) -> HubReference | CivitaiReference | str:
    """Return what a hub id or a link refers to. A link to a file on any other host is returned as text."""
    text = text.strip()
    if not is_link(text):
        if reference := HubReference.parse(text):
            return reference
        raise ModelError(f"{without_secrets(text)} is neither a link nor a hub id (OWNER/NAME)")
    url = text if re.match(r"(?i)https?://", text) else f"https://{text}"
    try:
        query = dict(parse_qsl(urlsplit(url).query))
    except ValueError:
        raise ModelError(f"{without_secrets(text)} is not a valid link") from None
    if (path := HUGGING_FACE.path_of(url)) is not None:
        return _on_hugging_face(url, path, query)
    if (path := CIVITAI.path_of(url)) is not None:
        return _on_civitai(url, path, query)
    return url


def _on_hugging_face(url: str, path: str, query: dict[str, str]) -> HubReference | str:
    if match := _NOT_A_MODEL.fullmatch(path):  # upscalers are often kept in data sets
        return f"{HUGGING_FACE.endpoint}{match[1]}/resolve/{match[2]}"
    match = _HUB_PATH.fullmatch(path)
    if match and not path.startswith(("/datasets/", "/spaces/", "/collections/")):
        reference = HubReference.parse(match[1])
        revision = unquote(match[2] or "main")
        file = query.get("show_file_info") or unquote(match[3] or "")
        if reference and stays_inside(revision) and (not file or stays_inside(file)):
            return HubReference(reference.repository, revision, file or reference.file)
    raise _names_no_model(url)


def _on_civitai(url: str, path: str, query: dict[str, str]) -> CivitaiReference:
    match = _CIVITAI_PATH.fullmatch(path)
    if match is None:
        raise _names_no_model(url)
    version = match[2] or query.get("modelVersionId", "")
    if not re.fullmatch(r"[0-9]{0,10}", version):
        raise _names_no_model(url)
    return CivitaiReference(int(match[1]) if match[1] else None, int(version) if version else None, query)


def _names_no_model(url: str) -> ModelError:
    return ModelError(
        f"{without_secrets(url)} is not a link to a model",
        remedy="copy the address of the model's page, or of its file",
    )
