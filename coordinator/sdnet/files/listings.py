"""Asks a host which files are behind an address, with their sizes, their hashes and their licence."""

from __future__ import annotations

import re
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from pathlib import PurePosixPath
from typing import Any
from urllib.parse import parse_qsl, quote, unquote, urlencode, urlsplit

from sdnet.files import web
from sdnet.files.addresses import CivitaiReference, HubReference, is_link, read_address, stays_inside
from sdnet.files.errors import ModelError, quoted
from sdnet.files.hosts import CIVITAI, HUGGING_FACE, without_secrets

COMMIT = re.compile(r"[0-9a-f]{40}|[0-9a-f]{64}")
MAX_PAGES = 100  # of a thousand files each
MAX_NAME_BYTES = 200  # file systems allow 255, and an unfinished download's name is longer than its own


@dataclass(frozen=True)
class RemoteFile:
    name: str  # its path in the repository, or its file name
    size: int | None
    sha256: str  # empty if the host states none
    url: str = field(repr=False)  # it may hold a token, so it is never shown or stored


@dataclass(frozen=True)
class Listing:
    title: str
    page: str  # where a person reads and accepts the licence
    licence: str  # empty if it is not stated
    gated: bool
    files: tuple[RemoteFile, ...]
    named: str  # the file or the folder that the address singled out, if any
    commit: str = ""  # of a repository


def is_address(text: str) -> bool:
    """Whether the text is a link or a hub id. The network is not used."""
    return is_link(text) or HubReference.parse(text) is not None


def list_files(address: str) -> Listing:
    """List a hub id's repository, or what a link leads to. It raises ModelError if the host refuses."""
    match read_address(address):
        case HubReference() as reference:
            listing = list_repository(reference)
            if reference.file and not any(f"{file.name}/".startswith(f"{reference.file}/") for file in listing.files):
                raise ModelError(
                    f"{reference.repository} has no file {reference.file}", remedy=f"see {listing.page}/tree/main"
                )
            return listing
        case CivitaiReference() as reference:
            return _list_civitai(reference)
        case url:
            return _list_link(url)


def list_repository(reference: HubReference) -> Listing:
    repository = reference.repository
    api = f"{HUGGING_FACE.endpoint}/api/models/{repository}"
    match web.get_json(f"{api}/revision/{quote(reference.revision, safe='')}?blobs=true", repository)[0]:
        case {"sha": str(commit), "siblings": list(siblings), **details} if COMMIT.fullmatch(commit):
            pass
        case _:
            raise ModelError(f"the hub's answer about {quoted(repository)} lists no files", remedy="check HF_ENDPOINT")
    folder = f"{HUGGING_FACE.endpoint}/{repository}/resolve/{commit}"
    files = _hub_files(siblings, folder)
    if any(file.size is None for file in files.values()):  # mirrors give the sizes and hashes only with the tree
        described = _hub_files(_tree(f"{api}/tree/{commit}?recursive=true", repository), folder)
        files = {name: described.get(name, file) for name, file in files.items()}
    page = f"{HUGGING_FACE.site}/{repository}"
    licence = _hub_licence(details.get("cardData"))
    return Listing(repository, page, licence, bool(details.get("gated")), (*files.values(),), reference.file, commit)


def _tree(url: str, repository: str) -> list[object]:
    entries: list[object] = []
    for _ in range(MAX_PAGES):
        try:
            page, url = web.get_json(url, repository)
        except ModelError:
            break  # a download then learns them from its own headers
        entries += page if isinstance(page, list) else []
        if not url:
            break
    return entries


def _hub_files(entries: Iterable[object], folder: str) -> dict[str, RemoteFile]:
    files = {}
    for entry in entries:
        match entry:
            case {"rfilename": str(name), **rest} | {"type": "file", "path": str(name), **rest} if stays_inside(name):
                large = _mapping(rest.get("lfs"))
                size = large.get("size", rest.get("size"))
                sha256 = _sha256(large.get("sha256", large.get("oid")))  # a gated repository hides it from strangers
                files[name] = RemoteFile(name, size if type(size) is int else None, sha256, f"{folder}/{quote(name)}")
    return files


def _hub_licence(card: object) -> str:
    match card:
        case {"license": "other", "license_name": str(name)} | {"license": str(name)} | {"license": [str(name), *_]}:
            return _one_line(name)
    return ""


def _list_civitai(reference: CivitaiReference) -> Listing:
    def ask(path: str) -> dict[str, Any]:
        return _mapping(web.get_json(f"{CIVITAI.endpoint}/api/v1/{path}", "the model's description")[0])

    version = ask(f"model-versions/{reference.version}") if reference.version is not None else {}
    number = version.get("modelId", reference.model)
    model = ask(f"models/{number}") if type(number) is int else {}
    if not version:  # the newest comes first
        version = next(map(_mapping, _sequence(model.get("modelVersions"))), {})
    entries = [_mapping(entry) for entry in _sequence(version.get("files"))]
    entries = [entry for entry in entries if isinstance(entry.get("downloadUrl"), str)]
    if not entries or type(number) is not int or type(version.get("id")) is not int:
        raise ModelError("Civitai lists no files for this model", remedy="see on its page whether it was withdrawn")

    entries.sort(key=lambda entry: not entry.get("primary"))
    files: list[RemoteFile] = []
    for entry in entries:
        file = _civitai_file(entry, reference.query.get("token", ""))
        if any(file.name == other.name for other in files):  # a version's precisions may share one name
            path = PurePosixPath(file.name)
            precision = _mapping(entry.get("metadata")).get("fp", "")
            file = replace(file, name=_file_name(f"{path.stem}_{precision}_{entry.get('id', len(files))}{path.suffix}"))
        files.append(file)
    page = f"{CIVITAI.site}/models/{number}?modelVersionId={version['id']}"
    chosen = (file for file, entry in zip(files, entries, strict=True) if _is_chosen(entry, reference.query))
    if (named := next(chosen, None)) is None:
        raise ModelError("this version has no file of the kind that the link asks for", remedy=f"see {page}")
    title = _one_line(f"{model.get('name', '')} {version.get('name', '')}")
    return Listing(title, page, _civitai_licence(model), False, tuple(files), named.name)


def _civitai_file(entry: dict[str, Any], token: str) -> RemoteFile:
    url = entry["downloadUrl"]
    try:
        path = CIVITAI.path_of(url)
    except ValueError:
        path = None
    if path is not None:
        query = dict(parse_qsl(urlsplit(url).query))
        # The link's type and precision do not always single out a file, and its number does.
        added = {"fileId": entry.get("id"), "token": token}
        query |= {key: str(value) for key, value in added.items() if value}
        url = f"{CIVITAI.endpoint}{path}?{urlencode(query)}"
    kibibytes = entry.get("sizeKB")
    size = round(kibibytes * 1024) if isinstance(kibibytes, int | float) and 0 < kibibytes < 1 << 40 else None
    return RemoteFile(
        _file_name(str(entry.get("name"))), size, _sha256(_mapping(entry.get("hashes")).get("SHA256")), url
    )


def _is_chosen(entry: dict[str, Any], query: dict[str, str]) -> bool:
    if "fileId" in query:
        return query["fileId"] == str(entry.get("id"))
    stated = _mapping(entry.get("metadata")) | {"type": entry.get("type")}
    return all(stated.get(key) in (None, query[key]) for key in query.keys() & {"type", "format", "size", "fp"})


def _civitai_licence(model: dict[str, Any]) -> str:
    """Civitai names no licence. A maker ticks what others may do, within the licence of the base model."""
    if "allowCommercialUse" not in model:
        return ""
    uses = {
        "Image": "selling pictures",
        "RentCivit": "Civitai's generator",
        "Rent": "paid generation services",
        "Sell": "selling the model",
    }
    ticked = re.findall(r"\w+", str(model["allowCommercialUse"]))  # it has been a word, a list and "{Image,Rent}"
    allowed = [words for use, words in uses.items() if use in ticked]
    terms = [f"commercial use for {', '.join(allowed)}" if allowed else "no commercial use"]
    if model.get("allowNoCredit") is False:
        terms.append("its maker must be credited")
    if model.get("allowDerivatives") is False:
        terms.append("merges may not be shared")
    return f"the base model's, and its maker's terms: {'; '.join(terms)}"


def _list_link(url: str) -> Listing:
    from email.message import Message  # slow to import

    shown = without_secrets(url)
    try:
        with web.get(url, 0, 1, web.LISTING_SECONDS) as answer:  # signed links often refuse HEAD
            described = Message()
            for header in ("Content-Type", "Content-Disposition"):
                described[header] = answer.headers.get(header, "")
    except web.TransientError as problem:
        raise web.unreachable(url, shown, problem) from None
    if described.get_content_type() == "text/html":
        raise ModelError(f"{shown} is a web page, not a file", remedy="copy the link of its download button")
    ends = [unquote(urlsplit(each).path).rpartition("/")[2] for each in (url, answer.url)]
    name = _file_name(described.get_filename() or next((end for end in ends if "." in end), ends[0]))
    return Listing(name, shown, "", False, (RemoteFile(name, answer.size, answer.sha256, url),), name)


def _file_name(stated: str) -> str:
    """Make a name that is safe on every system: it has no folder, is not hidden, and is not too long."""
    name = re.sub(r'[<>:"|?*]', "_", _one_line(re.split(r"[/\\]", stated)[-1], 1024)).strip(". ") or "model"
    suffix = PurePosixPath(name).suffix[:16]
    stem = name.removesuffix(suffix).encode()[: MAX_NAME_BYTES - len(suffix.encode())]
    return stem.decode(errors="ignore") + suffix


def _one_line(text: str, most: int = 200) -> str:
    return "".join(filter(str.isprintable, " ".join(text.split())))[:most]


def _sha256(stated: object) -> str:
    return stated.lower() if isinstance(stated, str) and re.fullmatch(r"[0-9a-fA-F]{64}", stated) else ""


def _mapping(value: object) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}


def _sequence(value: object) -> list[object]:
    return value if isinstance(value, list) else []
