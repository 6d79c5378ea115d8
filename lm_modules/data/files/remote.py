"""Download files unless an unchanged copy is cached: from the web, an fsspec store or the Hugging Face hub."""

import re
import warnings
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path, PurePath, PurePosixPath
from typing import Any
from urllib.parse import unquote, urlsplit

from fsspec.utils import glob_translate

from ...callbacks.errors import SettingError, StoreError
from ...callbacks.storage.secrets import short_url
from ...callbacks.storage.store import Store, check_url, download, is_on_web, split_checksum, version_of
from ...errors import UserError
from .cache import CacheEntry, cache_folder, digest

HUB_TIMEOUT = 15  # Seconds.
HUB_REPOSITORY = r"(?P<repository>(?![^/]*/?[^/@]*(--|\.\.))\w([\w.-]*\w)?/\w([\w.-]{0,94}\w)?)"  # As the hub allows.


class RemoteData:
    """What a URL names: one file on the web, or a file, a folder or a glob in a store such as S3.

    Attributes:
        label: The URL without its secrets, for messages.
        path: The part of the URL within its store.
    """

    def __init__(self, url: str) -> None:
        self._url = url
        self.label = short_url(url).partition("#")[0]
        self.is_on_web = is_on_web(url)
        with self._as_user_errors():
            self._address, self._checksum = split_checksum(url)
            check_url(self._address, "download")
            if self.is_on_web:
                self._store, self.path = Store(self._address), ""
            else:
                self._store, self.path = Store.split(self._address)

    def download_from_web(self) -> Path:
        """The local copy of the file. If the server fails, an earlier copy serves, so that a run can go on."""
        name = _local_name(unquote(urlsplit(self._address).path.rpartition("/")[2]))
        key = digest(self._url)
        if self._checksum:  # It says which content is meant, so the server need not be asked.
            return self._cached(key, {name: ("", None)})
        copies = [folder for folder in cache_folder().glob(f"downloads/{key}*") if (folder / name).is_file()]
        try:
            info = self._required_info(Store(self._address, retries=not copies), "")
        except UserError as error:
            if not copies:
                raise
            warnings.warn(f"{error} The copy that was downloaded before is used.", stacklevel=2)
            latest = max(copies, key=lambda folder: folder.stat().st_mtime)
            return self._cached(latest.name, {name: ("", None)})
        return self._cached(f"{key}-{digest(_version(info))}", {name: ("", info["size"])})

    def download_from_store(self, path: str | PurePosixPath) -> Path:
        """The local copy of a file. A token file brings along the index and the metadata that lie beside it."""
        path = PurePosixPath(path)
        stem = _local_name(path.stem)
        paths = {stem + path.suffix: str(path)}  # By local name.
        infos = {stem + path.suffix: self._required_info(self._store, str(path))}
        if path.suffix.lower() in (".bin", ".npy"):
            siblings = {stem + suffix: path.with_suffix(suffix) for suffix in (".idx", ".meta.json")}
            for name, sibling in (siblings | {"meta.pkl": path.with_name("meta.pkl")}).items():
                info = self._file_info(str(sibling))
                if info:
                    paths[name], infos[name] = str(sibling), info
        key = digest(self._url, paths, [_version(info) for info in infos.values()])
        return self._cached(key, {name: (paths[name], infos[name]["size"]) for name in paths})

    def file_path(self, suffix: str = "") -> str | None:
        """The URL's path with `suffix` added, if the store has a file there."""
        return self.path + suffix if self._file_info(self.path + suffix) else None

    def file_sizes(self) -> dict[PurePosixPath, int]:
        """The size of each file that matches the URL as a glob, or that lies under it."""
        if self._checksum:
            raise UserError(f"{self.label} is no single file, so it takes no checksum.")
        folder, pattern, depth = self.path, ".*", None
        if re.search(r"[*?]", self.path):
            folder = re.split(r"[*?[]", self.path)[0].rpartition("/")[0]
            below = self.path.removeprefix(folder).strip("/")
            pattern = glob_translate(below)
            if "**" not in below:
                depth = below.count("/") + 1
        with self._as_user_errors():
            sizes = self._store.listing(folder, depth)
        return {PurePosixPath(folder, name): size for name, size in sizes.items() if re.match(pattern, name)}

    def list_folder(self, folder: PurePath) -> Iterable[str]:
        with self._as_user_errors():
            return self._store.entries(str(folder))

    def _file_info(self, path: str) -> dict[str, Any] | None:
        with self._as_user_errors():
            info = self._store.info(path)
        return info if info and info["type"] == "file" else None

    def _required_info(self, store: Store, path: str) -> dict[str, Any]:
        with self._as_user_errors():
            info = store.info(path)
            if info is None:
                raise FileNotFoundError
        return info

    def _cached(self, key: str, files: dict[str, tuple[str, int | None]]) -> Path:
        """The first file of a cache entry. `files` maps each local name to a path in the store and a size."""

        def build(folder: Path) -> dict[str, Any]:
            checksum = self._checksum
            for name, (path, size) in files.items():
                with self._as_user_errors():
                    download(self._store, path, folder / name, size, checksum)
                checksum = None  # It is that of the first file.
            return {}

        return CacheEntry("downloads", key, build).folder / next(iter(files))

    @contextmanager
    def _as_user_errors(self) -> Iterator[None]:
        try:
            yield
        except SettingError as error:
            raise UserError(str(error)) from None
        except FileNotFoundError:
            raise UserError(f"Cannot download {self.label}: not found (404). Check the address.") from None
        except StoreError as error:
            raise UserError(f"Cannot download {self.label}: {error.reason}. Check the address, or run again.") from None


def _version(info: dict[str, Any]) -> Any:
    """What tells a file from its earlier content: the store's own mark, or else only the size."""
    return version_of(info) or info["size"]


def _local_name(name: str) -> str:
    return "download-" + re.sub(r"[^\w.-]", "_", name)[-100:]


class NotOnHub(UserError):
    """Neither the hub nor its cache gave the files. The message completes a sentence that starts with "The hub"."""


def download_from_hub(name: str, revision: str | None, choose: Callable[[list[str]], list[str]]) -> Path:
    """The folder of a model repository's snapshot, with the files that `choose` picks from the list of all.

    If the hub cannot be reached, a cached snapshot serves. Files are fetched one by one, because `snapshot_download`
    asks for the repository's tree, which some caching proxies do not serve.
    """
    from huggingface_hub import HfApi

    cached = cached_snapshot(name, revision)
    try:
        # One request, without the minutes of retries that a download makes.
        info = HfApi().model_info(name, revision=revision, timeout=HUB_TIMEOUT)
    except Exception as error:  # The HTTP library beneath differs between versions, and so do its errors.
        if cached:
            return cached
        if http_status(error) in (401, 403, 404):
            what = "model or revision" if revision else "model"
            raise NotOnHub(f"has no such {what} that is open to you") from error
        raise NotOnHub("cannot be reached") from error
    wanted = choose([file.rfilename for file in info.siblings or []])
    if not wanted:
        raise NotOnHub("has none of the files that are needed")
    if cached and cached.name == info.sha and all((cached / file).exists() for file in wanted):
        return cached

    try:
        paths = download_hub_files(name, wanted, revision=revision)
    except Exception as error:
        advice = "If it is gated, run `hf auth login`." if http_status(error) in (401, 403) else "Run again."
        raise UserError(f"{name} could not be downloaded. {advice} ({first_line(error)})") from error
    snapshots = {path.parents[file.count("/")] for file, path in zip(wanted, paths, strict=True)}
    if len(snapshots) != 1:
        raise UserError(f"{name} changed on the hub while it was downloaded. Run again.")
    return snapshots.pop()


def download_hub_files(repository: str, files: list[str], **options: Any) -> list[Path]:
    """The files' copies in the hub's cache, fetched in parallel. `options` are those of `hf_hub_download`."""
    from huggingface_hub import hf_hub_download

    with ThreadPoolExecutor(8) as threads:
        return list(threads.map(lambda file: Path(hf_hub_download(repository, file, **options)), files))


def first_line(error: Exception) -> str:
    return (str(error).strip() or type(error).__name__).splitlines()[0]


def cached_snapshot(name: str, revision: str | None) -> Path | None:
    """The folder that the hub's cache has for a repository, if any. This makes no request."""
    from huggingface_hub import snapshot_download

    try:
        return Path(snapshot_download(name, revision=revision, local_files_only=True, allow_patterns=[]))
    except Exception:  # Nothing is cached.
        return None


def http_status(error: Exception) -> int | None:
    response = getattr(error, "response", None)
    return getattr(response, "status_code", None)
