"""Works out what an address offers: one model in several types, a diffusers folder, or a single file."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import PurePosixPath

from sdnet.catalogue.quant_names import quant_in, spelled, without_quant
from sdnet.context import warn
from sdnet.families.loading import files_of_model
from sdnet.files.addresses import HubReference
from sdnet.files.containers import ONNX, SUFFIXES, open_tensors
from sdnet.files.errors import ModelError
from sdnet.files.headers import header_of, headers_of
from sdnet.files.listings import Listing, RemoteFile, list_files, list_repository
from sdnet.files.onnx_files import choose_onnx, is_onnx, onnx_files
from sdnet.files.sources import INDEXES, named_file, standard_weights, weight_files
from sdnet.files.stand_ins import side_by_side
from sdnet.lookup.catalogue import CatalogueSource

_DENOISER_FOLDERS = {"diffusion_models", "unet", "checkpoints"}
# The folders in which a repository keeps what its denoiser needs, by the option that takes each.
_COMPANION_FOLDERS = {"llm": {"text_encoders", "text_encoder"}, "vae": {"vae"}}
_SHARD = re.compile(r"-\d{5}-of-\d{5}")
_LIBRARY_NAMES = re.compile(r"(diffusion_pytorch_model|(pytorch_|adapter_)?model|pytorch_lora_weights|learned_embeds)")
_VARIANT_NAMES = re.compile(r"diffusion_pytorch_model_([a-z]+)\.safetensors|model_(\w+)\.onnx")
_MOST_NAMED = 12


@dataclass(frozen=True)
class Offer:
    """What one option takes, in one type. It is a file, or a folder of them."""

    name: str  # of the file or the folder, as its makers would have it
    files: tuple[RemoteFile, ...]
    listing: Listing
    quant: str = ""
    is_pipeline: bool = False

    @property
    def is_folder(self) -> bool:
        return len(self.files) > 1

    @property
    def is_detector(self) -> bool:
        """It goes by the name, since an ONNX file has no header that tells more."""
        return is_onnx(self.name)

    @property
    def size(self) -> int:
        return sum(file.size or 0 for file in self.files)

    def inner_name(self, file: RemoteFile) -> str:
        """The file's path inside the folder."""
        return file.name if self.is_pipeline else PurePosixPath(file.name).name

    def stand_in(self) -> str:
        """A path that opens like it, made from headers alone."""
        first = headers_of(self.files)[0]
        return str(first.parents[self.files[0].name.count("/")] if self.is_pipeline else first)


def offers_of_sources(sources: Sequence[CatalogueSource]) -> list[Offer]:
    """One offer for each type. A source that has moved or been withdrawn is left out, as long as another answers."""

    def ask(source: CatalogueSource) -> list[Offer] | ModelError:
        try:
            return _offers_of_source(source)
        except ModelError as error:
            return error

    answers = side_by_side(ask, sources)
    offers = [offer for answer in answers if isinstance(answer, list) for offer in answer]
    if not offers:
        raise next(answer for answer in answers if isinstance(answer, ModelError))
    if isinstance(first := answers[0], ModelError):  # the others have fewer types
        warn(*first.problem.cause, ", so the choice is among the files of other repositories")
    return offers


def _offers_of_source(source: CatalogueSource) -> list[Offer]:
    reference = HubReference.parse(source.address)
    assert reference is not None
    listing = list_repository(replace(reference, file=""))
    if not reference.file:
        return offers_of_listing(listing)
    files = (_with_hash(file, source) if file.name == reference.file else file for file in listing.files)
    listing = replace(listing, files=tuple(files))
    if is_onnx(reference.file):
        return _onnx_offers(replace(listing, named=reference.file))
    siblings = _models_among(_lone_files(listing.files)).get(without_quant(reference.file))
    if not siblings:
        raise ModelError(f"{listing.title} no longer has {reference.file}", remedy=f"see {listing.page}")
    return _typed(siblings, listing, {reference.file: source.quant})


def _with_hash(file: RemoteFile, source: CatalogueSource) -> RemoteFile:
    """The host's own hash comes first, since makers do replace a file. Mirrors and gated repositories state none."""
    return replace(file, sha256=file.sha256 or source.sha256)


def offers_of_address(address: str, any_type: bool) -> list[Offer]:
    """With `any_type`, an address that names a file also offers the other types beside it."""
    listing = list_files(address)
    named = next((file for file in listing.files if file.name == listing.named), None)
    if named is None:
        return offers_of_listing(listing)
    if is_onnx(named.name):
        return _onnx_offers(listing)[: None if any_type else 1]
    siblings = _models_among(_lone_files(listing.files)).get(without_quant(named.name))
    if any_type and siblings:
        return _typed(siblings, listing, {})
    if PurePosixPath(named.name).name in (*INDEXES, "config.json"):
        return offers_of_listing(replace(listing, named=named.name.rpartition("/")[0]))
    names = named_file(HubReference(listing.title, file=named.name), [file.name for file in listing.files])
    return [_offer(_files_named(listing, names), listing)]


def offers_of_listing(listing: Listing) -> list[Offer]:
    """The offers of a whole repository, or of the folder in it that the address names."""
    prefix = f"{listing.named}/" if listing.named else ""
    files = [file for file in listing.files if file.name.startswith(prefix)]
    names = [file.name for file in files]
    if not set(INDEXES).isdisjoint(names):
        chosen = files_of_model(listing)
        return [Offer(_repository_name(listing), tuple(chosen), listing, is_pipeline=True)]
    if onnx_files(names) and not weight_files(names):
        return _onnx_offers(listing)
    lone = _main_files(_lone_files(files), prefix)
    has_quants = any(file.name.endswith(".gguf") for file in lone)
    if not has_quants and (standard := standard_weights(names, prefix, None, is_encoder=True)):
        return [_offer(_files_named(listing, standard), listing)]
    models = list(_models_among(lone).values())
    quantised = [files for files in models if any(file.name.endswith(".gguf") for file in files)]
    models = quantised or models  # a GGUF repository often has a copy of the VAE too
    if not models:
        raise ModelError(f"{listing.title} holds no model file that sdnet reads", remedy=f"see {listing.page}")
    if len(models) > 1:
        addresses = "".join(f"\n{listing.title}:{files[0].name}" for files in models[:_MOST_NAMED])
        more = f"\nand {len(models) - _MOST_NAMED} more" if models[_MOST_NAMED:] else ""
        raise ModelError(f"{listing.title} holds {len(models)} models", remedy=f"name one of them:{addresses}{more}")
    return _typed(models[0], listing, {})


def _onnx_offers(listing: Listing) -> list[Offer]:
    """The ONNX file that the address means, and after it the other types of that file."""
    names = [file.name for file in listing.files]
    chosen = choose_onnx(HubReference(listing.title, file=listing.named), names)
    others = [name for name in onnx_files(names) if name != chosen and without_quant(name) == without_quant(chosen)]
    offers = [_offer([file], listing) for file in _files_named(listing, [chosen, *others])]
    return [replace(offer, quant=offer.quant or "F32") for offer in offers] if others else offers


def companions_beside(listing: Listing, field: str) -> list[list[Offer]]:
    """The text encoders or VAEs in a denoiser's own repository, each in its types."""
    folders = _COMPANION_FOLDERS.get(field, set())
    files = [file for file in _lone_files(listing.files) if folders & _folders_of(file) and not _is_library(file.name)]
    return [_typed(each, listing, {}) for each in _models_among(files).values()]


def _lone_files(files: Iterable[RemoteFile]) -> list[RemoteFile]:
    by_name = {file.name: file for file in files}
    return [by_name[name] for name in weight_files(by_name) if not _SHARD.search(name)]


def _main_files(files: list[RemoteFile], prefix: str) -> list[RemoteFile]:
    """Leave out the encoders, VAEs, vision towers and LoRAs that come with a denoiser."""
    if denoisers := [file for file in files if _DENOISER_FOLDERS & _folders_of(file)]:
        return denoisers
    others = {"loras", *(name for names in _COMPANION_FOLDERS.values() for name in names)} - set(prefix.split("/"))
    mains = [file for file in files if not others & _folders_of(file) and not re.search("mmproj|imatrix", file.name)]
    return mains or files


def _folders_of(file: RemoteFile) -> set[str]:
    return set(file.name.lower().split("/")[:-1])


def _models_among(files: Iterable[RemoteFile]) -> dict[str, list[RemoteFile]]:
    """Group the files that differ only in type or container. A pickle is dropped if there is a safer file."""
    models: dict[str, list[RemoteFile]] = {}
    for file in files:
        models.setdefault(without_quant(file.name), []).append(file)
    return {name: [file for file in own if file.name.endswith(SUFFIXES[:3])] or own for name, own in models.items()}


def _typed(files: Sequence[RemoteFile], listing: Listing, stated: dict[str, str]) -> list[Offer]:
    offers = []
    for file in files:
        quant = stated.get(file.name) or quant_in(file.name)
        if not quant and len(files) > 1:
            quant = stored_quant(file)
        offers.append(replace(_offer([file], listing), quant=quant))
    return offers


def stored_quant(file: RemoteFile) -> str:
    """The type that most of a file's weights have, or an empty string if its header cannot be read."""
    sizes = Counter[str]()
    with suppress(ModelError):
        for tensor in open_tensors(header_of(file)).tensors.values():
            sizes[tensor.encoding.name] += tensor.size
    return spelled(re.sub(r"^f8.*", "fp8", max(sizes, key=sizes.__getitem__, default="")))


def _offer(files: Sequence[RemoteFile], listing: Listing) -> Offer:
    """A file that a library named, such as model.safetensors, takes the name of its repository."""
    path = PurePosixPath(files[0].name)
    name = path.name
    variant = _VARIANT_NAMES.fullmatch(name)
    if len(files) > 1 or ((_is_library(name) or variant) and listing.commit):
        folders = [part for part in path.parts[:-1] if part != ONNX[1:]]
        stem = "-".join([_repository_name(listing), *folders, *filter(None, variant.groups() if variant else ())])
        name = stem if len(files) > 1 else stem + path.suffix
    return Offer(name, tuple(files), listing, quant_in(path.name))


def _is_library(name: str) -> bool:
    return bool(_LIBRARY_NAMES.fullmatch(PurePosixPath(name).name.partition(".")[0]))


def _repository_name(listing: Listing) -> str:
    return listing.title.rpartition("/")[2]


def _files_named(listing: Listing, names: Sequence[str]) -> list[RemoteFile]:
    by_name = {file.name: file for file in listing.files}
    return [by_name[name] for name in names]
