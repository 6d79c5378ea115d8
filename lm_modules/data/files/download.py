"""Copy files from the web or from a store that fsspec knows into the cache, once."""

import re
import string
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path, PurePath, PurePosixPath
from typing import Any
from urllib.parse import quote, unquote

import fsspec
from fsspec.callbacks import TqdmCallback

from ...errors import UserError
from .cache import Entry, digest, hash_file

_CHECKSUM = re.compile(r"#(sha256|sha512|sha1|md5)=([0-9a-f]+)$", re.IGNORECASE)  # As pip writes it.
_VERSION_KEYS = ("size", "ETag", "etag", "blob_id", "mtime", "last_modified", "created")  # Each store has its own.


def is_url(name: str) -> bool:
    return bool(re.match(r"(\w+::)*[a-zA-Z][\w+.-]+://", name))


def without_keys(name: str) -> str:
    """A path as it may be shown or stored. A URL may hold a key before its host, or in its query."""
    return re.sub(r"(?<=://)[^/]*@|\?[^#]*=[^#]*", "", name) if is_url(name) else name


class Remote:
    """What a URL names. The web offers single files, which are taken to stay the same. A store is asked each time."""

    def __init__(self, url: str) -> None:
        self.url, self.shown = url, without_keys(url).partition("#")[0]
        self.on_web = bool(re.match("https?://", url, re.IGNORECASE))
        self._checksum = _CHECKSUM.search(url)
        address = _CHECKSUM.sub("", url)
        if re.search(r"://[^/]*@" if self.on_web else r"://[^/]*:.*@", address):
            raise UserError(
                f"{url.partition('://')[0]}://...: a name and password in a URL are not supported, since the run's "
                "config would keep them. Use the store's environment variables, or download the file."
            )
        if self.on_web and "#" in address:
            raise UserError(f"{self.shown}: write the checksum after the URL as #sha256=HEX (or sha512, sha1, md5).")
        with self._reported():
            if self.on_web:
                self._system, self.path = _web(), quote(address, safe=string.punctuation)
            else:
                self._system, self.path = fsspec.url_to_fs(address, skip_instance_cache=True)

    def download(self) -> Path:
        """The local copy of a file on the web."""
        name = unquote(self.path.partition("?")[0].rpartition("/")[2])
        return self._fetch(digest(self.url), {_local_name(name): self.path})

    def file(self, suffix: str = "") -> str | None:
        """The file that the URL names, with this suffix added."""
        with self._reported():
            return self.path + suffix if self._system.isfile(self.path + suffix) else None

    def listing(self) -> dict[PurePosixPath, int]:
        """The sizes of the files that match the URL, or that lie under it."""
        if self._checksum:
            raise UserError(f"{self.shown} is no single file, so it takes no checksum.")
        with self._reported():
            search = self._system.glob if re.search(r"[*?]", self.path) else self._system.find
            found = search(self.path, detail=True)
        return {PurePosixPath(path): info["size"] for path, info in found.items() if info["type"] == "file"}

    def names_in(self, folder: PurePath) -> set[str]:
        with self._reported():
            return {PurePosixPath(path).name for path in self._system.ls(str(folder), detail=False)}

    def copy(self, path: str | PurePosixPath) -> Path:
        """The local copy of a file in the store, with the files beside it that describe its tokens."""
        path = PurePosixPath(path)
        stem = _local_name(path.stem)
        wanted = {stem + path.suffix: str(path)}
        with self._reported():
            if path.suffix.lower() in (".bin", ".npy"):
                beside = {stem + suffix: str(path.with_suffix(suffix)) for suffix in (".idx", ".meta.json")}
                beside["meta.pkl"] = str(path.with_name("meta.pkl"))
                wanted |= {name: other for name, other in beside.items() if self._system.isfile(other)}
            infos = [self._system.info(other) for other in wanted.values()]
        versions = [[str(info.get(key)) for key in _VERSION_KEYS] for info in infos]
        return self._fetch(digest(self.url, wanted, versions), wanted)

    def _fetch(self, key: str, wanted: dict[str, str]) -> Path:
        first = next(iter(wanted))

        def build(folder: Path) -> dict[str, Any]:
            bar = {"desc": "Downloading", "unit": "B", "unit_scale": True, "leave": False}
            for name, path in wanted.items():
                with self._reported(), TqdmCallback(bar) as callback:
                    self._system.get_file(path, str(folder / name), callback=callback)
            if self._checksum:
                algorithm, expected = self._checksum[1].lower(), self._checksum[2].lower()
                if (found := hash_file(folder / first, algorithm)) != expected:
                    raise UserError(
                        f"{self.shown} has the {algorithm} checksum {found}, not {expected}. "
                        "The download was discarded. Check the address and the checksum."
                    )
            return {}

        return Entry("downloads", key, build).folder / first

    @contextmanager
    def _reported(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # Each store's client has errors of its own.
            reason = "not found (404)" if isinstance(error, FileNotFoundError) else str(error) or type(error).__name__
            reason = re.sub(r"\?[^\s'\"]+", "", reason).rstrip(".")
            raise UserError(f"Cannot download {self.shown}: {reason}. Check the address, or run again.") from None


def _web() -> Any:
    from aiohttp import ClientTimeout

    # aiohttp would ignore proxies, give up after five minutes in all, and unpack what the checksum is of.
    client = {"trust_env": True, "timeout": ClientTimeout(sock_connect=60, sock_read=60), "auto_decompress": False}
    headers = {"User-Agent": "lm-modules", "Accept-Encoding": "identity"}
    return fsspec.filesystem("http", client_kwargs=client, headers=headers, encoded=True)


def _local_name(name: str) -> str:
    return "download-" + re.sub(r"[^\w.-]", "_", name)[-100:]
