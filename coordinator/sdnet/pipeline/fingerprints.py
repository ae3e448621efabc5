from sdnet.lookup.fingerprints import Fingerprints as Fingerprints  # noqa: F401 MOVED
from sdnet.lookup.fingerprints import at_commit as at_commit  # noqa: F401 MOVED
