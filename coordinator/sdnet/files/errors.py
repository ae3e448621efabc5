"""The error for every file that cannot serve as the model it was given for."""

from sdnet_proto.errors import SdnetError


class ModelError(SdnetError):
    """A model file is missing, damaged, of another kind or for another family."""
