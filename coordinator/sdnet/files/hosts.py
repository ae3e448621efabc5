"""Knows Hugging Face and Civitai as hosts: where each is, which token is its own, and what its refusals mean."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from urllib.parse import urlsplit

from sdnet.files.errors import ModelError, quoted
from sdnet_proto.errors import UNPRINTABLE


def without_secrets(url: str) -> str:
    """Return a link as messages and records may show it: with no password, and no query, which may hold a token."""
    bare = re.split(r"[?#]", url.strip(), maxsplit=1)[0]
    return UNPRINTABLE.sub("", re.sub(r"(?<=://)[^/]*@", "", bare)).replace("\n", "")


def host_name(url: str) -> str:
    return without_secrets(url).partition("://")[2].partition("/")[0] or without_secrets(url)


def _origin(url: str) -> tuple[str, str | None, int | None] | None:
    try:
        parts = urlsplit(url)
        return parts.scheme, parts.hostname, parts.port or {"http": 80, "https": 443}.get(parts.scheme)
    except ValueError:
        return None


class ModelHost:
    """Any web server. It gets no token."""

    def token(self) -> str:
        return ""

    def refusal(self, url: str, status: int, headers: Mapping[str, str]) -> ModelError:
        if status in (401, 403):
            return ModelError(
                f"{host_name(url)} refuses {without_secrets(url)} ({status})",
                remedy="copy the link again if it has expired, or download the file in a browser",
            )
        return ModelError(f"{host_name(url)} does not have {without_secrets(url)} ({status})", remedy="check the link")


class _KnownHost(ModelHost):
    title: str
    site: str
    domains: tuple[str, ...]
    endpoint_variable: str
    token_variables: tuple[str, ...]

    @property
    def endpoint(self) -> str:
        """Where requests go, which is the site or a mirror of it."""
        return (os.environ.get(self.endpoint_variable) or self.site).rstrip("/")

    def owns(self, url: str) -> bool:
        """The scheme and the port must match too, so that a token never goes to plain HTTP or to another service."""
        origin = _origin(url)
        return origin is not None and origin in (_origin(self.endpoint), _origin(self.site))

    def path_of(self, link: str) -> str | None:
        """Return the path of a link to this site or to its mirror, and None for any other link."""
        parts, mirror = urlsplit(link), urlsplit(without_secrets(self.endpoint))
        if (parts.hostname or "").removeprefix("www.") in self.domains:
            return parts.path
        if self.owns(link) and parts.path.startswith(f"{mirror.path}/"):
            return parts.path.removeprefix(mirror.path)
        return None

    def token(self) -> str:
        token = (next(filter(None, map(os.environ.get, self.token_variables)), "") or self._saved_token()).strip()
        if not re.fullmatch(r"[!-~]*", token):
            cause = f"the {self.title} token has characters that no token has"
            raise ModelError(cause, remedy=f"check {self.token_variables[0]}")
        return token

    def _saved_token(self) -> str:
        return ""


class _HuggingFace(_KnownHost):
    title = "Hugging Face"
    site = "https://huggingface.co"
    domains = ("huggingface.co", "hf.co")
    endpoint_variable = "HF_ENDPOINT"
    token_variables = ("HF_TOKEN", "HUGGING_FACE_HUB_TOKEN")

    @property
    def is_forbidden(self) -> bool:
        return os.environ.get("HF_HUB_OFFLINE", "").lower() in ("1", "true", "yes", "on")

    def cache_of(self, repository: str) -> Path:
        """Return the repository's folder in the cache of Hugging Face's own client."""
        cache = os.environ.get("HF_HUB_CACHE") or os.environ.get("HUGGINGFACE_HUB_CACHE") or self._home() / "hub"
        return Path(os.path.expanduser(cache)) / f"models--{repository.replace('/', '--')}"

    def repository_of(self, url: str) -> str:
        """Return OWNER/NAME from the address of a listing or of a file, or else nothing."""
        match = re.match(r"/(?:api/models/)?([^/]+/[^/]+)/(?:resolve|revision|tree)/", self.path_of(url) or "")
        return match[1] if match else ""

    def refusal(self, url: str, status: int, headers: Mapping[str, str]) -> ModelError:
        repository = self.repository_of(url)
        if not repository:
            return super().refusal(url, status, headers)
        host = host_name(url)
        code = headers.get("X-Error-Code", "")
        said = headers.get("X-Error-Message", "")
        tokens = f"{self.site}/settings/tokens"
        if said.startswith("Invalid credentials") or (code == "GatedRepo" and status == 401 and self.token()):
            return ModelError(
                f"{host} does not accept your token, so it refuses {repository}",
                remedy=f"put a new one from {tokens} in HF_TOKEN",
            )
        if code == "GatedRepo" and not self.token():
            return ModelError(
                f"{repository} is gated",
                remedy=f"accept its licence at {self.site}/{repository}, and put a token from {tokens} in HF_TOKEN",
            )
        if code == "GatedRepo":
            return ModelError(
                f"{repository} is gated, and your token has no access to it",
                remedy=f"accept its licence at {self.site}/{repository} with the token's account, and wait if its "
                "maker approves each request; a fine-grained token must also be allowed to read gated repositories",
            )
        if code in ("RevisionNotFound", "EntryNotFound"):
            what = "revision" if code == "RevisionNotFound" else "file"
            return ModelError(f"{repository} has no such {what} ({without_secrets(url)})", remedy="check the name")
        if status == 401 and not self.token():  # the hub does not tell a stranger which private models exist
            return ModelError(
                f"{host} does not have {repository}, or it is private",
                remedy="check the name, or the folder's path; a private model needs a token in HF_TOKEN",
            )
        if status in (401, 404):
            return ModelError(
                f"{host} does not have {repository} ({status})", remedy="check the name, or the folder's path"
            )
        return ModelError(
            f"{host} refuses {repository} ({status})" + (f": {quoted(said)}" if said else ""),
            remedy=f"see {self.site}/{repository}, and what the token in HF_TOKEN may read",
        )

    def _saved_token(self) -> str:
        """Return the token that `hf auth login` saved."""
        with suppress(OSError, ValueError):
            return Path(os.path.expanduser(os.environ.get("HF_TOKEN_PATH") or self._home() / "token")).read_text()
        return ""

    def _home(self) -> Path:
        cache = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache")
        return Path(os.path.expanduser(os.environ.get("HF_HOME") or cache / "huggingface"))


class _Civitai(_KnownHost):
    title = "Civitai"
    site = "https://civitai.com"
    domains = ("civitai.com", "civitai.red", "civitai.green")
    endpoint_variable = "CIVITAI_ENDPOINT"
    token_variables = ("CIVITAI_API_TOKEN", "CIVITAI_TOKEN")

    def refusal(self, url: str, status: int, headers: Mapping[str, str]) -> ModelError:
        keys = f"{self.site}/user/account"
        if status == 401 and not (self.token() or "token=" in url):
            return ModelError(
                "Civitai gives this model only to people who are logged in",
                remedy=f"put an API key from {keys} in CIVITAI_API_TOKEN",
            )
        if status == 401:
            return ModelError(
                "Civitai does not accept your token", remedy=f"put a new API key from {keys} in CIVITAI_API_TOKEN"
            )
        if status == 403:
            return ModelError(
                f"Civitai refuses {without_secrets(url)} (403): the model may be in early access, or private",
                remedy="see its page, logged in with the account of CIVITAI_API_TOKEN",
            )
        return super().refusal(url, status, headers)


HUGGING_FACE = _HuggingFace()
CIVITAI = _Civitai()


def host_of(url: str) -> ModelHost:
    return next((host for host in (HUGGING_FACE, CIVITAI) if host.owns(url)), ModelHost())
