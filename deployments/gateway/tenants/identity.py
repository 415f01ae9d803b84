"""Decide which tenant a request comes from."""

import re
from collections.abc import Mapping, Sequence
from http import HTTPStatus
from typing import NamedTuple

from deployments.gateway.tenants.config import NAME_PATTERN, NOBODY, Tenant, TenantSettings
from deployments.gateway.tenants.file import digest_of

_DEFAULT = "default"
_NAME = re.compile(NAME_PATTERN)


class Credentials(NamedTuple):
    digests: Sequence[str]
    """The hex digest of each key that the request bears."""
    plain_key: int | None
    """The number, from 1, of the `--api-key` that is among them."""
    named: Sequence[str]
    """The values of the tenant header."""


class Sender(NamedTuple):
    tenant: Tenant
    has_plain_key: bool = False
    """Whether a plain key decided, which also opens the routes that concern every tenant."""


class Stranger(NamedTuple):
    status: HTTPStatus = HTTPStatus.UNAUTHORIZED
    why: str = ""


class Directory:
    """The tenants in force. With a file that has never been good, there are none."""

    def __init__(self, plain_keys: Sequence[str], has_file: bool, header: str | None) -> None:
        self.has_file, self.header = has_file, header
        self.listed: Mapping[str, TenantSettings] = {}
        self._plain_digests = {_name_of(n): digest_of(key) for n, key in enumerate(plain_keys, 1)}
        self._by_digest: dict[str, Tenant] = {}

    @property
    def names(self) -> list[str]:
        """Those that are known before any request comes."""
        return list(dict.fromkeys([*self.listed, *self._plain_digests]))

    def replace(self, listed: Mapping[str, TenantSettings]) -> None:
        self.listed = listed
        tenants = map(self.tenant, listed)
        self._by_digest = {key: each for each in tenants for key in each.settings.key_sha256}

    def tenant(self, name: str) -> Tenant:
        settings = self.listed.get(name, NOBODY.settings)
        return Tenant(name, settings, self._plain_digests.get(name, ""))

    def identify(self, credentials: Credentials) -> Sender | Stranger:
        # The time of this look-up reveals at most a part of a digest, and nothing of a key.
        for digest in credentials.digests:
            if digest in self._by_digest:
                return Sender(self._by_digest[digest])
        if self._plain_digests and credentials.plain_key is None:
            return Stranger()
        if credentials.named:
            return self._by_header(credentials.named)
        if credentials.plain_key is not None:
            return Sender(self.tenant(_name_of(credentials.plain_key)), True)
        return Stranger() if self.has_file else Sender(Tenant(_DEFAULT))

    def _by_header(self, values: Sequence[str]) -> Sender | Stranger:
        # Two values mean that the proxy has added its own to one that the client chose.
        if len(values) > 1 or not _NAME.fullmatch(name := values[0]):
            why = f"The header {self.header} must hold one name that matches {NAME_PATTERN}."
            return Stranger(HTTPStatus.BAD_REQUEST, why)
        if self.has_file and name not in self.listed:
            why = f"The header {self.header} names no tenant of this server."
            return Stranger(HTTPStatus.FORBIDDEN, why)
        return Sender(self.tenant(name))


def _name_of(plain_key: int) -> str:
    return f"key-{plain_key}"
