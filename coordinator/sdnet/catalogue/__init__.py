"""`sdnet pull` for every front end: the catalogue, the choice of a quantisation, and the download.

`offers` says what an address has, `local_files` what the user has, and `recognition` what a header holds. `choice`
and `fitting` ask the planner for the types. `proposing` puts these together, and `proposal` carries it out.
"""

from sdnet.catalogue.proposal import Proposal, ProposedFile, check_disk, pull
from sdnet.catalogue.proposing import is_here, propose
from sdnet.lookup.catalogue import CatalogueEntry, entries

__all__ = ["CatalogueEntry", "Proposal", "ProposedFile", "check_disk", "entries", "is_here", "propose", "pull"]
