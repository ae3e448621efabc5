import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from sdnet_proto.eight_bit import BLOCK, PACKED, pack, unpack
from sdnet_proto.failures import ProtocolError
from sdnet_proto.framing import Assembler, framed
from sdnet_proto.wire import messages


@given(st.integers(0, 1 << 20), st.integers(1, 9000), st.integers(-9, 7), st.sampled_from([np.float16, np.float32]))
def test_each_value_takes_one_byte_and_comes_back_close(seed, blocks, power, dtype):
    rng = np.random.default_rng(seed)
    power = np.clip(power, -2, 3) if dtype == np.float16 else power
    values = (rng.standard_normal((1, blocks, 1, BLOCK)) * 10.0**power).astype(dtype)
    values[0, rng.integers(blocks)] = 0
    values[0, rng.integers(blocks), 0, rng.integers(BLOCK)] *= 10
    codes = pack(values)
    assert codes.dtype == PACKED and codes.nbytes == values.size
    errors = np.abs(unpack(codes).astype(np.float64) - values)
    assert (errors <= np.abs(values.astype(np.float64)).max(-1, keepdims=True) / 100 + 1e-11).all()


@pytest.mark.parametrize("values", [np.ones(BLOCK + 1, np.float32), np.full(BLOCK, 1e30, np.float32)])
def test_what_does_not_suit_travels_as_it_is(values):
    assert pack(values) is values


def test_a_worker_unpacks_codes_and_a_coordinator_passes_them_on():
    codes = pack(np.linspace(-3, 3, 2 * BLOCK, dtype=np.float32).reshape(1, 2, 1, BLOCK))
    [request] = framed(messages.Request, {"x": codes})
    for unpacks, expected in ((False, codes), (True, unpack(codes))):
        assembler = Assembler({"x": codes.shape}, unpacks=unpacks)
        assembler.add(request.frames)
        assert np.array_equal(assembler.tensors["x"], expected) and assembler.tensors["x"].dtype == expected.dtype
    [ragged] = framed(messages.Request, {"x": codes.reshape(-1)[:5]})
    with pytest.raises(ProtocolError):
        Assembler({"x": (5,)}, unpacks=True).add(ragged.frames)
