"""Keeps web pages out. Any page can send a POST here, and by DNS rebinding also read the answer."""

import ipaddress
from collections.abc import Collection
from dataclasses import dataclass
from urllib.parse import urlsplit

from kvpass.errors import KVPassError
from kvpass.serve.refusal import Refusal

ANY = "*"
_DEFAULT_PORTS = {"http": ":80", "https": ":443"}
# No one can register these, so no page on the internet has such a name.
_LOCAL_DOMAINS = (".local", ".internal")


@dataclass(frozen=True)
class Access:
    api_key: str | None = None
    origins: Collection[str] = ()  # as browsers spell them
    hosts: Collection[str] = ()  # names without a port
    is_loopback: bool = True

    @staticmethod
    def of(
        api_key: str | None, origins: Collection[str], hosts: Collection[str], host: str, is_loopback: bool
    ) -> "Access":
        """From the command line. `host` is what the server listens on."""
        if ANY in origins and api_key is None:
            raise KVPassError(
                "--allow-origin '*' lets every web page in. Name the origins, or pass --api-key."
            )
        # On a network a server has names that it cannot know, and a page that rebinds one has no key.
        names = list(map(_named_host, hosts)) or ([ANY] if api_key and not is_loopback else [])
        return Access(api_key, list(map(_named_origin, origins)), [*names, _name_in(host)], is_loopback)

    def check(self, host: str | None, origin: str | None) -> None:
        """Of a request's headers. A browser always sends Host, and Origin with every POST or foreign read."""
        if host is not None and not self._knows(_name_in(host)):
            message = f"This server does not answer to the host {host[:200]!r}. Start it with --allow-host."
            raise Refusal(message, code="host_not_allowed", status=403)
        is_own = host is not None and origin in (f"http://{host}", f"https://{host}")
        if not (origin is None or is_own or origin in self.origins or ANY in self.origins):
            message = (
                f"This server does not answer pages from {origin[:200]!r}. Start it with --allow-origin."
            )
            raise Refusal(message, code="origin_not_allowed", status=403)

    def _knows(self, name: str) -> bool:
        if ANY in self.hosts:
            return True
        try:
            is_local = ipaddress.ip_address(name).is_loopback or not self.is_loopback
        except ValueError:
            is_nearby = "." not in name or name.endswith(_LOCAL_DOMAINS)
            is_local = f".{name}".endswith(".localhost") or (is_nearby and not self.is_loopback)
        return bool(name) and (is_local or name in self.hosts)


def _name_in(host: str) -> str:
    """Empty if it is none. The port plays no part, as tunnels and containers change it."""
    try:
        parts = urlsplit(f"//{host}")
        is_bare = parts.netloc == host and "@" not in host and (parts.port or 0) >= 0
    except ValueError:
        return ""
    return (parts.hostname or "").removesuffix(".") if is_bare else ""


def _named_host(host: str) -> str:
    name = _name_in(host) or _name_in(f"[{host}]")
    if not (name and name.isascii() and (name == ANY or ANY not in name)):
        raise KVPassError(
            f"--allow-host {host} is no host. Give a name in ASCII, such as llm.example.com, or '*'."
        )
    return name


def _named_origin(origin: str) -> str:
    scheme, _, host = origin.lower().removesuffix("/").partition("://")
    # Not "null", which any page can send from a sandboxed frame.
    if origin != ANY and not (scheme and _name_in(host) and origin.isascii() and ANY not in origin):
        raise KVPassError(
            f"--allow-origin {origin} is no origin. Give a scheme and a host, such as http://localhost:3000."
        )
    return ANY if origin == ANY else f"{scheme}://{host.removesuffix(_DEFAULT_PORTS.get(scheme, ''))}"
