"""Turns a catalogue name, an address or a denoiser that is here into a proposal. Only headers are fetched."""

from __future__ import annotations

import difflib
import hashlib
import os
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from sdnet.catalogue.choice import ladder_of, usual_of
from sdnet.catalogue.fitting import Fitted, ModelFitter, PlanAsker
from sdnet.catalogue.local_files import LocalFiles, safe_name
from sdnet.catalogue.offers import Offer, offers_of_address, offers_of_sources, stored_quant
from sdnet.catalogue.proposal import MAIN, Proposal, ProposedFile
from sdnet.catalogue.quant_names import bits_of, spelled
from sdnet.catalogue.recognition import PIPELINE, Recognised, recognise
from sdnet.files.addresses import HubReference, is_link
from sdnet.files.containers import ONNX, SUFFIXES
from sdnet.files.disk_cache import size_of
from sdnet.files.errors import ModelError
from sdnet.files.listings import is_address
from sdnet.files.onnx_files import is_onnx, needs_export
from sdnet.files.stand_ins import NeedsDownload
from sdnet.lookup.catalogue import CatalogueEntry, entries, entry_named
from sdnet.lookup.files import holds_weights
from sdnet.lookup.models_folder import DETECTOR, ModelsFolder
from sdnet.lookup.pulls import Pull, pulls
from sdnet.options import Options
from sdnet.options.values import shown
from sdnet.pipeline import Pipeline
from sdnet_proto.errors import SdnetError

_SUFFIXES = (*SUFFIXES, ONNX)
_ROLES = {"llm": "text encoder", "llm_vision": "vision tower", "vae": "VAE", "person_detector": "person detector"}
_KIND_OF_OPTION = {"llm": "text encoder", "llm_vision": "text encoder", "vae": "VAE"}


def propose(
    wanted: str, pipeline: Pipeline, folder: ModelsFolder, quant: str = "", like: Options | None = None
) -> Proposal:
    """`wanted` is a catalogue name, a link, a hub id, or a denoiser on this machine that lacks its encoder or VAE.

    The types are chosen for pictures with the size and the place that `like` has, if it has any.
    """
    devices = PlanAsker(pipeline, like or Options())
    wanted = wanted.strip()
    quant = spelled(quant)
    local = LocalFiles(folder)
    entry = entry_named(wanted)
    if entry is None and (own := _own_model(wanted, folder)):
        return _for_own_model(own, devices, local, quant)
    if entry is None and not is_address(wanted):
        raise _unknown(wanted)
    address = _address_key(entry.sources[0].address if entry else wanted)
    if earlier := _earlier_pull(entry, address, quant):
        return _with_entry(_of_pull(earlier, folder), entry)
    offers = offers_of_sources(entry.sources) if entry else offers_of_address(wanted, any_type=bool(quant))
    proposal = _for_offers(offers, entry, devices, local, quant)
    # An address that names one of several types must not come to mean whichever type was chosen.
    names_a_type = len(offers) > 1 and (entry is not None or offers[0].listing.named.endswith(_SUFFIXES))
    return _with_entry(replace(proposal, address="" if names_a_type else address), entry)


def is_here(entry: CatalogueEntry, folder: ModelsFolder) -> bool:
    """Whether the entry's name means a file on this machine. The network is not used."""
    with suppress(SdnetError):
        return bool(folder.find(entry.kind, entry.name))
    return False


def _own_model(wanted: str, folder: ModelsFolder) -> Path | None:
    if os.path.isfile(path := os.path.expanduser(wanted)):
        return Path(path).absolute()
    if not is_address(wanted):
        with suppress(SdnetError):
            return Path(path) if os.path.isfile(path := folder.find("model", wanted)) else None
    return None


def _unknown(wanted: str) -> SdnetError:
    names = [entry.name for entry in entries()]
    close = difflib.get_close_matches(wanted[:80].casefold(), names, n=1)
    hint = f"did you mean {close[0]}?" if close else f"the names are {', '.join(names)}"
    return SdnetError(f"{shown(wanted)} is neither in the catalogue, nor a link or a hub id (OWNER/NAME)", remedy=hint)


def _address_key(address: str) -> str:
    """A link is remembered by its hash, since it may hold a token."""
    is_hub_id = not is_link(address) and HubReference.parse(address)
    return address if is_hub_id else f"link:{hashlib.sha256(address.encode(errors='replace')).hexdigest()}"


def _earlier_pull(entry: CatalogueEntry | None, address: str, quant: str) -> Pull | None:
    """The latest pull of the same thing, if its files are all here and undamaged."""
    for pull in pulls():
        if (pull.name, pull.kind) == (entry.name, entry.kind) if entry else pull.address == address:
            is_whole = all(file.is_whole() for file in (pull.main, *pull.companions.values()))
            return pull if is_whole and quant in ("", pull.quant) else None
    return None


def _of_pull(pull: Pull, folder: ModelsFolder) -> Proposal:
    roles = {MAIN: "denoiser" if pull.companions and pull.kind == "model" else pull.kind, **_ROLES}
    files = {
        option: _own_file(roles.get(option, option), Path(file.path))
        for option, file in {MAIN: pull.main, **pull.companions}.items()
    }
    proposal = Proposal(pull.name, pull.name, pull.kind, files, folder, is_pulled=True)
    return replace(proposal, quant=pull.quant, quants=pull.quants)


def _with_entry(proposal: Proposal, entry: CatalogueEntry | None) -> Proposal:
    if entry is None:
        return proposal
    listing = proposal.folder.listing(entry.kind)
    pulled = {pull.main.path for pull in pulls() if pull.name == entry.name} | {str(proposal.by_option[MAIN].path)}
    namesakes = [path for name, path in listing.items() if name.rpartition("/")[2].casefold() == entry.name]
    is_taken = holds_weights(entry.name) or not pulled.issuperset(namesakes)
    name = _listed_name(proposal.by_option[MAIN].path) if is_taken else entry.name
    return replace(proposal, name=name, pulled_as=entry.name, title=entry.title, licence=entry.licence, page=entry.page)


def _for_own_model(path: Path, devices: PlanAsker, local: LocalFiles, quant: str) -> Proposal:
    found = Recognised(DETECTOR) if is_onnx(path.name) else recognise(str(path), str(path))
    if not found.is_denoiser:
        raise SdnetError(f"{path} is on this machine already, and needs no other file")
    fitter = ModelFitter(devices, local, found, None)
    fitted = fitter.around(str(path), bits_of(quant or "Q8_0"))
    files = {MAIN: _own_file("denoiser", path), **_companion_files(fitted, local)}
    proposal = Proposal(_listed_name(path), path.name, "model", files, local.folder, family=found.family)
    return replace(proposal, reasons=fitted.reasons, fits=fitted.fits)


def _for_offers(
    offers: Sequence[Offer], entry: CatalogueEntry | None, devices: PlanAsker, local: LocalFiles, quant: str
) -> Proposal:
    if quant and len(offers) == 1 and not (offers[0].quant or offers[0].is_pipeline or offers[0].is_detector):
        offers = [replace(offers[0], quant=stored_quant(offers[0].files[0]))]
    quants = tuple(dict.fromkeys(offer.quant for offer in sorted(offers, key=lambda o: o.size) if offer.quant))
    candidates = _of_type(offers, quant, quants) if quant else offers
    if candidates[0].is_detector:
        return replace(_for_detector(candidates[0], entry, local), quants=quants)
    main = next(filter(local.has, candidates), None) or usual_of(ladder_of(candidates))
    listing = main.listing
    try:
        found = PIPELINE if main.is_pipeline else recognise(_weights_of(main, local), main.name)
    except NeedsDownload:
        if entry is None:
            return _for_unread(main, local)
        found = Recognised(entry.kind)
    except ModelError:
        if re.search(r"(?i)yolo.*\.pt$", main.name):  # ADetailer's files hold nothing that sdnet recognises
            raise needs_export(main.name) from None
        raise

    fitted = Fitted(main)
    if found.kind == "model":
        fitted = ModelFitter(devices, local, found, entry).among(candidates, is_given=bool(quant))
    assert fitted.main is not None
    role = "denoiser" if found.is_denoiser else found.kind
    file = _file_for(fitted.main, role, found.kind, found.model_folder, local)
    return Proposal(
        name=_listed_name(file.path),
        title=listing.title,
        kind=found.kind,
        by_option={MAIN: file, **_companion_files(fitted, local)},
        folder=local.folder,
        licence=listing.licence,
        page=listing.page,
        family=found.family,
        quant=fitted.main.quant,
        quants=quants,
        reasons=fitted.reasons,
        fits=fitted.fits,
    )


def _for_detector(offer: Offer, entry: CatalogueEntry | None, local: LocalFiles) -> Proposal:
    """It runs on this machine's processor, so the planner is not asked."""
    files = {MAIN: _file_for(offer, DETECTOR, DETECTOR, "", local)}
    for option, part in entry.needs.items() if entry else ():
        files[option] = _file_for(offers_of_sources(part.sources)[0], _ROLES[option], DETECTOR, "", local)
    listing = offer.listing
    proposal = Proposal(_listed_name(files[MAIN].path), listing.title, DETECTOR, files, local.folder)
    reasons = () if entry else ("sdnet takes an ONNX file to be a detector, and can check that only when it is used.",)
    return replace(proposal, licence=listing.licence, page=listing.page, quant=offer.quant, reasons=reasons)


def _weights_of(offer: Offer, local: LocalFiles) -> str:
    copy = None if offer.is_folder else local.copy_of(offer)
    return str(copy or offer.stand_in())


def _of_type(offers: Sequence[Offer], quant: str, quants: Sequence[str]) -> list[Offer]:
    """The start of a name will do, so FP8 finds FP8_SCALED and Q4 the best 4-bit type."""
    exact = [offer for offer in offers if offer.quant == quant]
    begun = [offer for offer in offers if offer.quant.startswith(f"{quant}_")]
    if not (exact or begun):
        there = f"it comes in {', '.join(quants)}" if quants else "it comes in one type only"
        raise SdnetError(f"{offers[0].listing.title} has no type {shown(quant)}", field="quant", remedy=there)
    return exact or begun


def _for_unread(offer: Offer, local: LocalFiles) -> Proposal:
    """An old pickle, or a host that sends no parts of files. It goes to a hidden folder until its kind is known."""
    listing = offer.listing
    origin = hashlib.sha256(f"{listing.page} {offer.files[0].name}".encode(errors="replace")).hexdigest()[:16]
    stem, suffix = safe_name(offer.name, False)
    path = local.folder.download_root / ".unsorted" / origin / (stem + suffix)
    offer = replace(offer, name=stem + suffix, files=offer.files[:1])
    file = ProposedFile("file", path, offer.size, offer, offer.name, offer.files[0].sha256)
    reason = "Its header cannot be read alone, so sdnet can tell what it is only after the download."
    proposal = Proposal(stem, listing.title, "", {MAIN: file}, local.folder, reasons=(reason,))
    return replace(proposal, licence=listing.licence, page=listing.page)


def _companion_files(fitted: Fitted, local: LocalFiles) -> dict[str, ProposedFile]:
    files = {}
    for option, companion in sorted(fitted.companions.items()):
        if isinstance(companion, Offer):
            file = _file_for(companion, _ROLES[option], _KIND_OF_OPTION[option], "", local)
            files[option] = replace(file, licence=fitted.licences.get(option, ""))
        else:
            files[option] = _own_file(_ROLES[option], Path(companion))
    return files


def _file_for(offer: Offer, role: str, kind: str, model_folder: str, local: LocalFiles) -> ProposedFile:
    sha256 = "" if offer.is_folder else offer.files[0].sha256
    if copy := local.copy_of(offer):
        return ProposedFile(role, copy, offer.size, None, offer.name, sha256)
    copies = {file.name: copy for file in offer.files if (copy := local.copy_of_file(file))}
    path = local.free_path(offer, kind, model_folder)
    return ProposedFile(role, path, offer.size, offer, offer.name, sha256, copies=copies)


def _own_file(role: str, path: Path) -> ProposedFile:
    return ProposedFile(role, path, size_of(path))


def _listed_name(path: Path) -> str:
    return path.stem if path.suffix in _SUFFIXES else path.name
