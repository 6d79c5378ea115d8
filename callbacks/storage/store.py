"""Files under a path or a URL, through fsspec, and the download of one of them.

Every request is tried again if it fails, and given up if the store falls silent. Either ends in a StoreError, so None
or an empty listing always means that the store answered. fsspec's `exists`, `isdir`, `find` and `glob` are not used
here, because they report a failure as an absence.
"""

import os
import re
import string
import time
from collections.abc import Callable
from contextlib import suppress
from email.utils import parsedate_to_datetime
from pathlib import Path, PurePosixPath
from typing import Any, TypeVar
from urllib.parse import quote, unquote

import fsspec
from tqdm import tqdm

from ..errors import SettingError, StoreError
from . import files
from .retries import TransferProgress, http_status, request
from .secrets import has_login, is_url, short_url

Checksum = tuple[str, str]  # One of hashlib's algorithms, and a hex digest.

_SHORT = 1 << 18  # The bytes that even the slowest link moves within a client's own time-out.
# Each store has its own name for what changes with a file's content.
_VERSION_KEYS = ("ETag", "etag", "blob_id", "mtime", "last_modified", "created")

T = TypeVar("T")


def is_on_web(url: str) -> bool:
    return url.lower().startswith(("http://", "https://"))


def check_url(location: str, purpose: str = "open") -> None:
    """Refuse a URL that cannot work, without making a request."""
    if has_login(location):
        raise SettingError(
            f"{short_url(location)}: a name and password in a URL are not supported, since the logs would keep them. "
            "Give them in the environment, or in fsspec's own config."
        )
    if is_url(location):
        try:
            for scheme in re.findall(r"(?:^|::)([\w+.-]+)://", location):  # fsspec chains URLs with "::".
                fsspec.get_filesystem_class(scheme.lower())
        except (ImportError, ValueError) as error:  # fsspec names the package to install.
            raise SettingError(f"Cannot {purpose} {short_url(location)}: {error}") from None
        return
    typo = re.match(r"([a-zA-Z][\w+.-]+)(:/|:|//)(.*)", location)
    if typo and (typo[2] == ":/" or typo[1].lower() in fsspec.available_protocols()):
        meant = short_url(f"{typo[1]}://{typo[3]}")
        raise SettingError(f"A URL has :// after its scheme. Did you mean {meant}?")


class Store:
    """The files under `location`, by their relative names. The name "" stands for the location itself."""

    def __init__(self, location: str | Path, retries: bool = True) -> None:
        if isinstance(location, str):
            check_url(location)
        self.url = short_url(str(location))  # As it may be shown.
        self._location, self._retries = location, retries
        self._on_web = is_on_web(str(location))
        self._query = ""
        self._can_create = False  # Whether the store is known to refuse a write with `mode="create"` over a file.
        self._clients: dict[str, Any] = {}  # fsspec's file systems, for "short" requests and for "long" ones.
        if self._on_web:
            self._root, mark, query = quote(str(location), safe=string.punctuation).partition("?")
            self._query = mark + query
        else:
            self._clients["short"], self._root = request(f"open {self.url}", lambda _: self._connect(), retries)

    @classmethod
    def split(cls, url: str) -> tuple["Store", str]:
        """The whole store in which a URL lies, and the URL's name in it."""
        store = cls(url)
        name, store._root = store._root, ""
        return store, name

    def shown(self, name: str) -> str:
        """A file's URL as it may be shown. A store that `split` made shows the URL that it was given."""
        return _join(self.url, name) if self._root else self.url

    def is_at(self, folder: Path) -> bool:
        """Whether the location is this local folder."""
        is_local = not is_url(self._location) or self.url.startswith(("file://", "local://"))
        return is_local and Path(self._root).resolve() == folder.resolve()

    def info(self, name: str) -> dict[str, Any] | None:
        """What the store says of a file or a folder, such as its `type` and `size`. None if there is none."""
        return self._request("read", name, lambda fs, _: self._info(fs, name))

    def read(self, name: str, start: int | None = None) -> bytes | None:
        """A small file, or the rest of a file from the byte `start`. None if there is none."""

        def cat(fs: Any, _: TransferProgress) -> bytes | None:
            try:
                return fs.cat_file(self._address(name), start=start)
            except (FileNotFoundError, NotADirectoryError):
                return None

        return self._request("read", name, cat)

    def entries(self, name: str = "") -> dict[str, int | None]:
        """What lies directly in a folder: the size of each file, and None for each folder."""

        def ls(fs: Any, _: TransferProgress) -> list[dict[str, Any]]:
            try:
                return fs.ls(self._address(name), detail=True)
            except (FileNotFoundError, NotADirectoryError):
                return []

        found: dict[str, int | None] = {}
        for entry in self._request("list", name, ls):
            path = entry["name"].rstrip("/")
            child = PurePosixPath(unquote(path) if self._on_web else path).name
            if path != self._address(name).rstrip("/") and files.stays_inside(child):
                found[child] = None if entry["type"] == "directory" else (entry["size"] or 0)
        return found

    def listing(self, name: str = "", depth: int | None = None) -> dict[str, int]:
        """The sizes of the files in a folder, down to `depth` levels, by their names relative to it."""
        sizes = {}
        for child, size in self.entries(name).items():
            if size is not None:
                sizes[child] = size
            elif depth != 1:
                below = self.listing(_join(name, child), None if depth is None else depth - 1)
                sizes |= {f"{child}/{part}": size for part, size in below.items()}
        return sizes

    def get(self, name: str, path: Path, size: int = 0, report: Callable[[int], object] | None = None) -> bool:
        """Copy a file of about `size` bytes to `path`, and `report` the bytes so far. False if there is none."""

        def get_file(fs: Any, progress: TransferProgress) -> bool:
            progress.report = report
            try:
                fs.get_file(self._address(name), str(path), callback=progress)
            except (FileNotFoundError, NotADirectoryError):
                return False
            return True

        path.parent.mkdir(parents=True, exist_ok=True)
        return self._request("download", name, get_file, size)

    def put(self, path: Path, name: str, replace: bool = True) -> None:
        """Copy a file to the store, where it appears whole or not at all.

        Without `replace`, a name that is taken is a StoreError, as far as the store can tell that.
        """

        def put_file(fs: Any, progress: TransferProgress) -> None:
            if not fs.async_impl:
                self._put_and_rename(fs, path, name, replace, progress)
            elif self._can_create and not replace:
                fs.put_file(str(path), self._address(name), callback=progress, mode="create")
            else:
                fs.put_file(str(path), self._address(name), callback=progress)

        self._request("write", name, put_file, path.stat().st_size)

    def try_writing(self, path: Path) -> None:
        """Write a small file and delete it, to learn early whether that works, and whether `put` can spare a file."""

        def refuses_to_overwrite(fs: Any, _: TransferProgress) -> bool:
            try:
                if fs.async_impl:
                    fs.put_file(str(path), self._address(path.name), mode="create")
            except Exception as error:  # Not every S3 server knows conditional writes.
                return isinstance(error, FileExistsError)
            return False

        self.put(path, path.name)
        self._can_create = self._request("write", path.name, refuses_to_overwrite)
        with suppress(StoreError):  # A store that allows no deleting can still keep what is written.
            self.remove(path.name)

    def move(self, name: str, new: str, size: int = 0) -> None:
        """Rename a file of about `size` bytes. An object store copies it."""

        def mv(fs: Any, _: TransferProgress) -> None:
            if self._info(fs, name) is None:  # An earlier try may have moved it.
                return
            if not fs.async_impl:
                fs.makedirs(self._address(new).rpartition("/")[0], exist_ok=True)
            fs.mv(self._address(name), self._address(new))

        self._request("move", name, mv, size)

    def remove(self, name: str) -> None:
        """Delete a file or a folder, if it is there."""

        def rm(fs: Any, _: TransferProgress) -> None:
            with suppress(FileNotFoundError):
                fs.rm(self._address(name), recursive=True)

        self._request("delete", name, rm)

    def _address(self, name: str) -> str:
        if self._on_web:
            return _join(self._root, quote(name)) + self._query
        return _join(self._root, name)

    def _connect(self) -> tuple[Any, str]:
        """A new fsspec file system, and the location's path in it."""
        if self._on_web:
            from aiohttp import ClientTimeout

            # aiohttp would ignore proxies, give up after five minutes in all, and unpack what a checksum is of.
            timeout = ClientTimeout(sock_connect=15, sock_read=60)
            client = {"trust_env": True, "timeout": timeout, "auto_decompress": False}
            headers = {"User-Agent": "lm-modules", "Accept-Encoding": "identity"}
            return fsspec.filesystem("http", client_kwargs=client, headers=headers, encoded=True), self._root
        if not is_url(self._location):
            return fsspec.filesystem("file"), Path(self._location).expanduser().absolute().as_posix()
        return fsspec.url_to_fs(self._location, skip_instance_cache=True)

    def _info(self, fs: Any, name: str) -> dict[str, Any] | None:
        try:
            return fs.info(self._address(name))
        except (FileNotFoundError, NotADirectoryError) as error:
            # On the web, fsspec raises this for every failure.
            if self._on_web and error.__cause__ and http_status(error.__cause__) not in (404, 410):
                raise error.__cause__ from None
            return None

    def _put_and_rename(self, fs: Any, path: Path, name: str, replace: bool, progress: TransferProgress) -> None:
        """Upload to a file system, which unlike an object store would show a file while it grows."""
        target = PurePosixPath(name)
        partial = self._address(str(target.with_name(f".{target.name}.{os.urandom(4).hex()}.partial")))
        fs.makedirs(partial.rpartition("/")[0], exist_ok=True)
        try:
            fs.put_file(str(path), partial, callback=progress)
            if not replace and self._info(fs, name):
                raise FileExistsError(name)
            fs.mv(partial, self._address(name))
        except Exception:
            with suppress(Exception):
                fs.rm_file(partial)
            raise

    def _client(self, kind: str) -> Any:
        """Long transfers have a client of their own, so that a short request gets through beside them."""
        if kind not in self._clients:
            self._clients[kind], _ = self._connect()
            if kind == "long" and hasattr(self._clients[kind], "read_timeout"):
                # s3fs would start again after 15 seconds, while a slow link still drains what was sent.
                self._clients[kind].read_timeout = 600
        return self._clients[kind]

    def _request(self, verb: str, name: str, work: Callable[[Any, TransferProgress], T], size: int = 0) -> T:
        """The result of `work(client, progress)`, which moves about `size` bytes."""
        kind = "long" if size > _SHORT else "short"

        def attempt(progress: TransferProgress) -> T:
            fs = self._client(kind)
            if not fs.async_impl:  # Such a client has one connection. It serves again only if this request ends well.
                del self._clients[kind]
            fs.invalidate_cache()
            result = work(fs, progress)
            self._clients[kind] = fs
            return result

        def probe() -> None:
            self._info(self._client("short"), ".probe")

        return request(f"{verb} {self.shown(name)}", attempt, self._retries, size, probe if kind == "long" else None)


def download(store: Store, name: str, path: Path, size: int | None, checksum: Checksum | None = None) -> None:
    """Copy a file to `path`, where it appears whole or not at all. If the store lacks it, raise FileNotFoundError.

    Args:
        store: Where the file lies.
        name: Its name there.
        path: Where it goes.
        size: Its bytes, if they are known.
        checksum: What the file must have, if anything.
    """
    bar = tqdm(desc="Downloading", total=size, unit="B", unit_scale=True, leave=False)
    with bar, files.atomic(path) as partial:
        if not store.get(name, partial, size or 0, lambda done: bar.update(done - bar.n)):
            raise FileNotFoundError(name)
        if checksum:
            algorithm, expected = checksum
            found = files.hash_file(partial, algorithm)
            if found != expected:
                raise SettingError(
                    f"{store.shown(name)} has the {algorithm} checksum {found}, not {expected}. "
                    "The download was discarded. Check the address and the checksum."
                )


def split_checksum(url: str) -> tuple[str, Checksum | None]:
    """A URL without its `#sha256=HEX`, as pip writes that, and the checksum."""
    match = re.fullmatch(r"(.*)#(sha256|sha512|sha1|md5)=([0-9a-f]+)", url, re.IGNORECASE)
    if match:
        return match[1], (match[2].lower(), match[3].lower())
    if is_on_web(url) and "#" in url:
        shown = short_url(url).partition("#")[0]
        raise SettingError(f"{shown}: write the checksum after the URL as #sha256=HEX (or sha512, sha1, md5).")
    return url, None


def version_of(info: dict[str, Any]) -> list[str] | None:
    """What a store's `info` says of a file that changes with its content. None if it gives no more than a size."""
    version = [str(info.get(key)) for key in ("size", *_VERSION_KEYS)]
    modified = info.get("Last-Modified")
    if modified:
        with suppress(ValueError):
            # A web server counts whole seconds, so a file this new may be replaced under the same time.
            if abs(time.time() - parsedate_to_datetime(modified).timestamp()) < 2:
                modified = os.urandom(8).hex()
        return [*version, modified]
    return version if any(info.get(key) for key in _VERSION_KEYS) else None


def _join(folder: str, name: str) -> str:
    if folder and name:
        return f"{folder.rstrip('/')}/{name}"
    return folder or name
