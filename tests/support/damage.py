"""Hypothesis strategies that spoil files, for the parsers of model files."""

from hypothesis import strategies as st

from sdnet.files.containers import open_tensors
from sdnet.files.errors import ModelError

json_values = st.recursive(
    st.none() | st.booleans() | st.integers(-2, 20) | st.integers() | st.floats() | st.text(max_size=4),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=3), inner, max_size=2),
    max_leaves=5,
)


@st.composite
def _damage(draw):
    chance = draw(st.randoms(use_true_random=True))

    def damage(data):
        data = bytearray(data)
        for _ in range(chance.randint(1, 3)):
            start, length = chance.randrange(len(data) or 1), chance.choice([1, 1, 1, 2, 8])
            new = chance.choice([chance.randbytes(length), b"\xff" * length, bytes(length)])
            data[start : start + length] = new if chance.random() < 0.9 else b""
        return bytes(data)

    return damage


# Functions from a file's bytes to the same with a few changed or cut out.
damages = _damage()


def read_all(path):
    """Any exception other than a ModelError fails the test."""
    try:
        for tensor in open_tensors(path).tensors.values():
            assert tensor.floats().shape == tensor.shape
    except ModelError:
        return "refused"
    return "read"
