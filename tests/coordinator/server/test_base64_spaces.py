import sys

from sdnet.server.inputs import decode


def test_any_space_may_stand_in_base64():
    spaces = "".join(filter(str.isspace, map(chr, range(sys.maxunicode + 1))))
    assert decode(f"c2Ru{spaces}ZXQ={spaces}", "mask") == b"sdnet"
