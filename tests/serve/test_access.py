import pytest

from kvpass.errors import KVPassError
from kvpass.serve.access import Access
from kvpass.serve.refusal import Refusal

OWN = ["localhost", "LocalHost.:80", "app.localhost", "127.0.0.1:9", "127.0.0.2", "[::1]:8000", None]
NEARBY = ["192.0.2.7:8000", "[2001:db8::1]", "0.0.0.0", "llm:8000", "box.local", "host.docker.internal"]
FOREIGN = ["example.com", "localhost.example.com", "127.0.0.1.example.com:8000", "llm.example.com"]
BROKEN = ["", "example.com@localhost", "localhost/x", "localhost:x", "[::1", "::1"]


def lets_in(access, host="localhost:8000", origin=None):
    try:
        access.check(host, origin)
    except Refusal as refusal:
        assert refusal.status == 403
        return False
    return True


@pytest.mark.parametrize(
    ("key", "named", "is_loopback", "expected"),
    [
        (None, [], True, OWN),
        ("k", [], True, OWN),
        (None, ["LLM.example.com:443", "2001:db8::1"], True, [*OWN, NEARBY[1], FOREIGN[-1]]),
        (None, [], False, OWN + NEARBY),
        ("k", ["llm.example.com"], False, [*OWN, *NEARBY, FOREIGN[-1]]),
        ("k", [], False, OWN + NEARBY + FOREIGN + BROKEN),
        (None, ["*"], True, OWN + NEARBY + FOREIGN + BROKEN),
    ],
)
def test_a_host_is_answered_only_if_no_page_can_have_rebound_it(key, named, is_loopback, expected):
    access = Access.of(key, [], named, "127.0.0.1" if is_loopback else "0.0.0.0", is_loopback)
    assert [host for host in OWN + NEARBY + FOREIGN + BROKEN if lets_in(access, host)] == expected


def test_an_origin_is_answered_only_if_it_is_named_or_the_servers_own():
    access = Access.of(None, ["HTTPS://App.example.com:443/", "http://[::1]:3000"], [], "localhost", True)
    good = [None, "https://app.example.com", "http://[::1]:3000", "http://localhost:8000"]
    bad = ["null", "", "http://app.example.com", "https://app.example.com:8443", "http://localhost:3000"]
    assert [origin for origin in good + bad if lets_in(access, origin=origin)] == good
    assert lets_in(Access.of("k", ["*"], [], "localhost", True), origin="https://example.com")


@pytest.mark.parametrize(
    ("origins", "hosts"),
    [
        *(
            ([origin], [])
            for origin in ("*", "null", "example.com", "https://*.example.com", "http://a/page")
        ),
        *(([], [host]) for host in ("", "https://example.com", "*.example.com")),
    ],
)
def test_a_flag_that_would_match_nothing_or_every_page_is_refused(origins, hosts):
    with pytest.raises(KVPassError, match="--allow-"):
        Access.of(None, origins, hosts, "localhost", True)
