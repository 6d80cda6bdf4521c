"""The secret, the signature of an offer, and the share of the cache that offers may hold."""

import hmac
import random
import stat
from concurrent.futures import ThreadPoolExecutor

import pytest

import kvferry as kv
from kvferry._engine.offer import Offer, claimed_media_end
from kvferry._engine.offer_budget import OfferBudget
from kvferry._engine.secret import find_secret

TEXT = "0123456789abcdef-é"


@pytest.fixture(autouse=True)
def own_file(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "config"))
    monkeypatch.delenv("KVFERRY_SECRET", raising=False)
    return tmp_path / "config/kvferry/secret"


def test_engines_that_start_together_share_a_random_secret(own_file):
    with ThreadPoolExecutor() as threads:
        (secret,) = set(threads.map(lambda _: find_secret(None, None), range(4)))
    assert stat.S_IMODE(own_file.stat().st_mode) == 0o600
    assert list(own_file.parent.iterdir()) == [own_file]
    assert find_secret(str(own_file), None).for_offers == secret.for_offers
    assert secret.for_offers.hex() != secret.for_agents and not secret.given
    own_file.unlink()
    assert find_secret(None, None) != secret


@pytest.mark.parametrize("harm", ["readable by others", "no home"])
def test_a_secret_that_cannot_be_kept_is_private(own_file, monkeypatch, caplog, harm):
    kept = find_secret(None, None)
    if harm == "no home":
        monkeypatch.setenv("XDG_CONFIG_HOME", str(own_file))
    else:
        own_file.chmod(0o644)
    assert len({kept, find_secret(None, None), find_secret(None, None)}) == 3
    assert "set secret_file or KVFERRY_SECRET" in caplog.text


@pytest.mark.parametrize("saved", [TEXT, f"{TEXT}\n", f"{TEXT}\r\n", f"\ufeff{TEXT} \r\n\r\n"])
def test_a_secret_is_the_same_however_it_is_given(tmp_path, monkeypatch, saved):
    (tmp_path / "secret").write_text(saved, encoding="utf-8", newline="")
    from_file = find_secret(str(tmp_path / "secret"), None)
    monkeypatch.setenv("KVFERRY_SECRET", TEXT)
    assert from_file == find_secret(None, None) == find_secret(None, TEXT)
    assert from_file.given and repr(from_file) == "Secret(given=True)"


@pytest.mark.parametrize(
    ("content", "message"),
    [(None, "cannot be read: No such file"), (b" \n", "is empty"), (b"x" * 5000, "more than 4096")],
)
def test_a_bad_secret_file_is_named(tmp_path, content, message):
    if content is not None:
        (tmp_path / "secret").write_bytes(content)
    with pytest.raises(kv.InvalidArgument, match=message):
        find_secret(str(tmp_path / "secret"), None)


def test_no_character_of_an_offer_can_be_changed():
    offer = Offer(9, "p", "m", "c", 4, "key", "model", "", 30.0, {"0/rows": ["127.0.0.1:1"]}, {})
    text = offer.write(b"key")
    assert Offer.read(text, b"key") == offer
    edits = [text[:at] + chr(ord(text[at]) ^ 1) + text[at + 1 :] for at in range(len(text))]
    for forged in [*edits, offer.write(b""), "", None, 7, {}, "\ud800.\ud800", "." + "[" * 10**5]:
        with pytest.raises(kv.Mismatch, match="signature"):
            Offer.read(forged, b"key")
        assert claimed_media_end(forged) in (0, 4, 5)


def test_an_offer_of_this_release_is_read_with_any_fields_that_a_later_one_adds():
    golden = (
        '{"version":2,"tokens":9,"prompt":"p","media":"m","media_contents":"c","media_end":4,'
        '"key":"k","model":"w","adapter":"a","lease":30,"sources":{"s":["h:1"]},"starts":{"s":2},'
        '"prefixes":{"64":"d"}}'
    )
    offer = Offer(9, "p", "m", "c", 4, "k", "w", "a", 30, {"s": ["h:1"]}, {"s": 2}, {"64": "d"})
    for body in (golden, golden[:-1] + ',"later":1}'):
        text = f"{hmac.digest(b'key', body.encode(), 'sha256').hex()}.{body}"
        assert Offer.read(text, b"key") == offer
        assert body != golden or offer.write(b"key") == text


@pytest.mark.parametrize("seed", range(20))
def test_offers_stay_within_their_share_and_each_gets_its_turn(seed):
    choose, budget = random.Random(seed), OfferBudget(limit=20)
    waiting = {str(n): choose.sample(range(40), choose.randint(1, 20)) for n in range(30)}
    order, computing, offered = list(waiting), {}, []
    started = []
    while waiting or computing or offered:
        for name in list(waiting):
            if budget.reserve(name, len(waiting[name])):
                computing[name] = waiting.pop(name)
                started.append(name)
        if computing and choose.random() < 0.5:
            name = choose.choice(list(computing))
            offered.append(computing.pop(name))
            assert budget.hold(name, offered[-1])
        elif offered:
            budget.release(offered.pop(choose.randrange(len(offered))))
        assert budget.held_blocks == len({block for each in offered for block in each}) <= 20
    assert started == order
