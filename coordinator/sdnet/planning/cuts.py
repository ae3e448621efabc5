from sdnet.planning.parts import BlockRange as Layers  # noqa: F401 MOVED
from sdnet.planning.parts import GraphSlice as Piece  # noqa: F401 MOVED
from sdnet.planning.parts import PhasePart as Part  # noqa: F401 MOVED
from sdnet.planning.parts import TokenShare as Share  # noqa: F401 MOVED
from sdnet.planning.parts import blueprint_of as blueprint_of
from sdnet.planning.parts import blueprints_to_try as tries_of  # noqa: F401 MOVED
from sdnet.planning.parts import cut as cut
from sdnet.planning.parts import main_run as main_run
from sdnet.planning.parts import parts_of as parts_of
