import contextlib
from concurrent.futures import ThreadPoolExecutor

import pytest
from cryptography import x509
from cryptography.hazmat.primitives.serialization import Encoding
from hypothesis import given
from hypothesis import strategies as st

from sdnet.cli.main import main
from sdnet_proto.certificates import identity
from sdnet_proto.channel import is_of_another_cluster
from sdnet_proto.key import BadKey, Key, KeyFile, KeyRing, current_key, ensure_key, key_path


@pytest.fixture(autouse=True)
def own_home(tmp_path, monkeypatch):
    monkeypatch.setenv("SDNET_HOME", str(tmp_path / "home"))
    monkeypatch.delenv("SDNET_KEY", raising=False)


def test_a_key_is_read_however_it_is_typed():
    key = Key.generate()
    typed = key.text.upper().replace("0", "O").replace("1", "l")
    for variant in (typed, typed.replace("-", ""), typed.replace("-", " – "), f'"{typed}"\r\n'):
        assert Key.parse(variant) == key


def test_a_mistyped_key_is_refused_without_being_shown():
    text = Key.generate().text
    wrong = text[:-1] + ("a" if text[-1] != "a" else "b")
    with pytest.raises(BadKey, match="typing mistake") as refusal:
        Key.parse(wrong)
    assert wrong[:9] not in str(refusal.value)
    assert text not in repr(Key(text))


@given(st.text())
def test_any_text_is_a_key_or_a_bad_key(text):
    with contextlib.suppress(BadKey):
        assert len(Key.parse(text).text) == 24


def test_workers_that_start_together_make_one_private_key():
    assert current_key() is None
    with ThreadPoolExecutor(6) as pool:
        keys, made = zip(*pool.map(lambda _: ensure_key(), range(6)), strict=True)
    assert (len(set(keys)), sum(made)) == (1, 1)
    assert key_path().stat().st_mode & 0o777 == 0o600


def test_a_key_file_that_others_can_read_is_made_private():
    ensure_key()
    key_path().chmod(0o644)
    current_key()
    assert key_path().stat().st_mode & 0o777 == 0o600


def test_the_variable_wins_and_stores_nothing(monkeypatch):
    key = Key.generate()
    monkeypatch.setenv("SDNET_KEY", key.text)
    assert ensure_key() == (key, False)
    assert not key_path().exists()


def test_key_prints_the_key_alone_and_join_keeps_the_old_one(capsys):
    assert main(["key"]) == main(["key"]) == 0
    first, second = capsys.readouterr().out.splitlines()
    assert first == second == current_key().text
    other = Key.generate()
    assert main(["join", *other.text.split("-")]) == 0
    assert current_key() == other
    assert KeyFile().read().texts == [other.text, first]
    assert main(["join", "nonsense"]) == 2
    assert current_key() == other
    assert main(["key", "--new"]) == 0
    assert capsys.readouterr().out.strip() == current_key().text != other.text
    assert first in key_path().with_name("key.previous").read_text()


def test_a_newer_key_file_is_refused_and_left_alone(capsys):
    key_path().write_text("sdnet key file 3\nsomething else\n")
    assert main(["key"]) == main(["join", Key.generate().text]) == 2
    assert "upgrade sdnet" in capsys.readouterr().err
    assert key_path().read_text() == "sdnet key file 3\nsomething else\n"


def test_nodes_derive_one_authority_from_one_key():
    key = Key.generate()
    ours, theirs = identity(key), identity.__wrapped__(key)
    certificate = x509.load_pem_x509_certificate(theirs.certificate)
    assert ours.private_key != theirs.private_key
    certificate.verify_directly_issued_by(x509.load_pem_x509_certificate(ours.authority))
    assert not is_of_another_cluster(certificate.public_bytes(Encoding.DER), key)
    assert is_of_another_cluster(certificate.public_bytes(Encoding.DER), Key.generate())


def test_derivation_never_changes():
    """Stored keys and saved addresses depend on it, and so does telling a peer of another release to upgrade."""
    assert Key.parse("0123-4567-89ab-cdef-gh29").tag == "f65b4b12"


KEYS = [Key.generate() for _ in range(4)]


@given(st.lists(st.sampled_from(KEYS), min_size=1))
def test_joins_in_any_order_keep_every_key(keys):
    key_path().unlink(missing_ok=True)
    for key in keys:
        assert not KeyFile().change(lambda ring, key=key: ring.joined(key))
    assert set(KeyFile().read().keys) == set(keys)


def test_a_key_from_key_new_replaces_the_others_however_it_is_passed_on():
    old, own = KEYS[:2]
    new = Key.parse(Key.generate(replaces_others=True).text.upper())
    revoker = KeyRing.of([old]).revoked_for(new).joined(own)
    assert KeyRing.of([old]).joined(new).keys == (new,)
    assert revoker.main == new and revoker.joined(new) == revoker
    assert KeyRing.of([own, old]).merged(revoker).keys == (own, new)


def test_leaving_keeps_the_old_keys_aside(capsys):
    KeyFile().change(lambda _: KeyRing.of(KEYS))
    assert main(["key", "--leave"]) == 0
    assert KeyFile().read().texts == [capsys.readouterr().out.strip()]
    assert current_key() not in KEYS
    KeyFile().previous.replace(key_path())
    assert KeyFile().read().keys == tuple(KEYS)


def test_a_previous_key_is_not_trusted_and_a_file_of_version_1_is_read_and_rewritten_as_version_2():
    for path, key in ((key_path(), KEYS[0]), (KeyFile().previous, KEYS[1])):
        path.write_text(f"sdnet key file 1\n{key.text}\n")
    assert KeyFile().read() == KeyRing.of(KEYS[:1])
    KeyFile().change(lambda _: KeyRing.of(KEYS[2:3]))
    assert key_path().read_text() == f"sdnet key file 2\n{KEYS[2].text}\n"


def test_a_damaged_file_is_named_and_then_kept_aside_by_a_join(capsys):
    key_path().write_text("sdnet key file 2\nnonsense\n")
    assert main(["key"]) == 2 and "sdnet join KEY" in capsys.readouterr().err
    assert KeyFile().change(lambda ring: ring.joined(KEYS[0]))
    assert current_key() == KEYS[0] and "nonsense" in KeyFile().previous.read_text()
