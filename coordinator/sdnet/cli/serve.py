"""`sdnet serve`: the web page, and A1111's and OpenAI's APIs."""

from __future__ import annotations

import argparse
import os
import secrets
import socket
import sys
from contextlib import closing
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

from sdnet.cli import flags
from sdnet.context import warn
from sdnet.options import DEFAULT_MODEL, FIELDS, FILE_KIND_OF, FieldKind, Options, files_of, values
from sdnet_proto.addresses import EVERYWHERE, is_loopback, join_address
from sdnet_proto.errors import Flag, SdnetError
from sdnet_proto.home import home
from sdnet_proto.sizes import parse_size
from sdnet_worker.tabs.address import reachable_addresses
from sdnet_worker.tabs.certificate import certificate, certificate_advice
from sdnet_worker.tabs.server import listening_host

if TYPE_CHECKING:
    from ssl import SSLContext

MIN_PASSWORD = 8
_NO_MODEL = "\nThere is no model yet. Choose one on that page, or run `sdnet pull klein`; no restart is needed."
_EXTRA = ("fastapi", "fastapi_offline", "prometheus_client", "python_multipart", "uvicorn")
_OCCASIONAL = ("wildcards_dir", "upscalers_dir", "ip_adapter", "clip_vision")
_OF_FILES = (FIELDS["output_format"].flag, FIELDS["quality"].flag)
_PER_REQUEST = ("from", *(field.flag for field in FIELDS.values() if field.per_request))


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("server").add_argument
    add(
        "--host",
        "-l",
        "--listen-ip",
        default="127.0.0.1",
        help="where to listen; 0.0.0.0 is everywhere (default: this machine only)",
    )
    add("--port", "--listen-port", default=7860, help="0 takes any free one (default: 7860)")
    add("--api-auth", metavar="USER:PASSWORD", help="needed on any other --host; also read from SDNET_API_AUTH")
    add("--tls-cert", metavar="FILE", help="serve only HTTPS, with this certificate (default: this machine's own)")
    add("--tls-key", metavar="FILE", help="its key, unless the certificate's file holds it")
    add("-o", "--output", dest="gallery", metavar="FOLDER", help="the gallery (default: ~/.sdnet/gallery)")
    add(
        "--library",
        action="append",
        default=[],
        metavar="FOLDER",
        help="also show every picture in this folder and its subfolders on the page; may be repeated",
    )
    add("--queue-size", default=16, metavar="N", help="requests that may wait; more are told 'busy' (default: 16)")
    add("--max-request", default="32M", metavar="SIZE", help="the largest request (default: 32M)")
    flags.add_picture_flags(parser, prompt_argument=False)
    flags.add_cluster_flags(parser)


def run(args: argparse.Namespace) -> int:
    if not all(map(find_spec, _EXTRA)):
        raise SdnetError("'sdnet serve' needs the server extra; in sdnet's folder, run: pip install '.[server]'")
    from sdnet.farm.manifest import update_verdicts
    from sdnet.lookup.files import with_absolute_paths, with_files_found
    from sdnet.lookup.models_folder import ModelsFolder
    from sdnet.pipeline.pipeline import Pipeline
    from sdnet.server.app import create_app
    from sdnet.server.gallery import Gallery
    from sdnet.server.http_server import HttpServer
    from sdnet.server.job_store import JobStore
    from sdnet.server.page_invitations import OnDemandTabServer
    from sdnet.server.service import JobService
    from sdnet.server.settings import Settings
    from sdnet_worker.tabs.listener import listen

    port = flags.read_flag("--port", values.whole(0, 65535), args.port)
    queue_size = flags.read_flag("--queue-size", values.whole(1, 1000), args.queue_size)
    max_request = flags.read_flag("--max-request", parse_size, args.max_request)
    host = listening_host(args.host)
    credential = _credential(args.api_auth or os.environ.get("SDNET_API_AUTH"), host)
    if args.tls_key and not args.tls_cert:
        raise SdnetError("--tls-key needs a --tls-cert FILE")
    tls = _tls(args.tls_cert, args.tls_key, credential)
    given = flags.given_options(args)
    if misplaced := [flag for flag in _PER_REQUEST if flag in dict(args.given)]:
        raise SdnetError(f"--{misplaced[0]} is for each request to choose; leave it out of 'sdnet serve'")
    if misplaced := [flag for flag in _OF_FILES if flag in dict(args.given)]:
        raise SdnetError(f"the gallery holds PNG files; leave --{misplaced[0]} out of 'sdnet serve'")
    # These may be saved for other commands.
    given = {flag: value for flag, value in given.items() if flag not in (*_PER_REQUEST, *_OF_FILES)}
    if (mode := Options(mode=given.get("mode", "img_gen")).mode) != "img_gen":
        raise SdnetError(f"--mode {mode} is for each request to choose; leave it out of 'sdnet serve'")

    folder = Path(os.path.expanduser(given["models-dir"])) if "models-dir" in given else None
    if "model" not in given and "diffusion-model" not in given and (default := _default_model(folder)):
        given["model"] = default
    has_model = "model" in given or "diffusion-model" in given
    base = with_absolute_paths(with_files_found(Options.from_dict(given), complete=False))
    _check_named(base)
    vae = os.fspath(base.vae) if base.vae else None
    settings = Settings(base, ModelsFolder(folder, base.main_file if has_model else None, vae, base), given)
    settings.update({"sd_model_checkpoint": settings.describe()["sd_model_checkpoint"]})  # finds its encoder and VAE
    pictures = Path(os.path.expanduser(args.gallery)) if args.gallery else home() / "gallery"
    gallery = Gallery(pictures, private=not args.gallery)
    libraries = list(map(_library_folder, args.library))

    with (
        listen(host, port) as listener,
        Pipeline(**flags.cluster_settings(args)) as pipeline,
        closing(JobStore(home() / "queue", pictures, port)) as store,
        closing(
            JobService(
                pipeline,
                settings,
                gallery,
                store,
                queue_size=queue_size,
                libraries=libraries,
                after_verdicts=update_verdicts,
            )
        ) as service,
        closing(OnDemandTabServer(host)) as tab_server,
    ):
        if has_model:
            service.defaults()  # a bad model or flag ends the command now, rather than each request later
        app = create_app(
            service, tab_server, credential=credential, max_request_bytes=max_request, https_only=bool(args.tls_cert)
        )
        greeting = _greeting(host, listener.getsockname()[1], has_given_certificate=bool(args.tls_cert))
        greeting += "" if has_model else _NO_MODEL
        announce = partial(print, greeting, file=sys.stderr, flush=True)
        server = HttpServer(app, service, listener, tls, announce)
        service.restore()
        server.run()
    return 0


def _library_folder(given: str) -> Path:
    """One that is missing is only warned of, since a disk that is unplugged must not keep a service from starting."""
    folder = Path(os.path.abspath(os.path.expanduser(given)))
    if not given or (os.path.exists(folder) and not os.path.isdir(folder)):
        raise SdnetError(f"--library must be a folder, and {given!r} is not one")
    if not os.access(folder, os.R_OK | os.X_OK):
        warn(f"--library {folder} does not exist or cannot be read; its pictures are shown once it can be")
    return folder


def _default_model(folder: Path | None) -> str | None:
    """Return one that is on this machine, so that starting the server downloads nothing."""
    from sdnet.families.loading import is_downloaded
    from sdnet.lookup.models_folder import ModelsFolder
    from sdnet.server.settings import first_model

    if folder is None and is_downloaded(DEFAULT_MODEL):
        return DEFAULT_MODEL
    library = ModelsFolder(folder)
    name = first_model(library)
    return name and library.find("model", name)


def _tls(given_certificate: str | None, given_key: str | None, credential: str | None) -> SSLContext | None:
    """A server with no credential answers only on loopback, and has no password to protect."""
    from sdnet_worker.tabs.listener import tls_context

    if given_certificate:
        try:
            return tls_context(given_certificate, given_key)
        except OSError as problem:
            raise SdnetError(f"--tls-cert and --tls-key must be a certificate and its key in PEM: {problem}") from None
    if credential is None:
        return None
    own = certificate()
    return tls_context(own.cert_path, own.key_path)


def _greeting(host: str, port: int, has_given_certificate: bool) -> str:
    """What the terminal says once the server answers."""
    scheme = "http" if is_loopback(host) and not has_given_certificate else "https"
    everywhere = ", and on this machine's other addresses" if host in EVERYWHERE else ""
    serving = f"Serving on {scheme}://{join_address(_host_to_show(host), port)}{everywhere}. Ctrl-C stops it."
    if has_given_certificate or is_loopback(host):
        return serving
    lines = [serving, certificate_advice(certificate())]
    if host in EVERYWHERE:
        lines.append(f"On this machine, http://localhost:{port} opens with no warning.")
    lines.append(f"API clients can use http:// on the same port, or https:// if they trust {certificate().cert_path}.")
    return "\n".join(lines)


def _host_to_show(host: str) -> str:
    if host == "0.0.0.0":
        return reachable_addresses()[0]
    return socket.gethostname() if host == "::" else host


def _check_named(base: Options) -> None:
    """Only some requests use these, so drawing with the defaults would not find them missing."""
    named = [*files_of(base, FieldKind.FOLDER), *files_of(base, FieldKind.MODEL_FILE)]
    for name, path in named:
        is_occasional = name in _OCCASIONAL or FILE_KIND_OF.get(name) == "detector"
        if is_occasional and not os.path.exists(path):
            raise SdnetError(Flag(name), f" {path} does not exist")


def _credential(given: str | None, host: str) -> str | None:
    example = f"SDNET_API_AUTH=me:{secrets.token_urlsafe(9)}"
    if not given:
        if not is_loopback(host):
            raise SdnetError(
                f"anyone who reaches {host} could use your devices, so it needs a credential; "
                f"give --api-auth USER:PASSWORD, or set one such as {example}"
            )
        return None
    user, _, password = given.partition(":")
    if not user or len(password) < MIN_PASSWORD:
        raise SdnetError(
            f"the credential must be USER:PASSWORD, with {MIN_PASSWORD} characters or more, like {example}"
        )
    return given
