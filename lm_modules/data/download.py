"""Fetch an http(s) URL into the cache, once."""

import hashlib
import re
import string
from http.client import HTTPException
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote, urlsplit
from urllib.request import Request, urlopen

from tqdm import tqdm

from ..errors import UserError
from .cache import cached, digest


def download(url: str) -> Path:
    """The local copy. A checksum follows the URL as in pip: `https://host/corpus.zip#sha256=HEX`."""
    try:
        parts = urlsplit(url)
    except ValueError as error:
        raise UserError(f"The data's URL is malformed: {error}.") from None
    shown = f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}"  # A query may hold a key.
    if parts.username:
        raise UserError(
            f"{shown}: a name and password in a URL are not supported. Download the file and give its path."
        )
    checksum = re.fullmatch(r"(sha256|sha512|sha1|md5)=([0-9a-f]+)", parts.fragment.lower())
    if parts.fragment and not checksum:
        raise UserError(f"{shown}: write the checksum after the URL as #sha256=HEX (or sha512, sha1, md5).")
    name = "download-" + re.sub(r"[^\w.-]", "_", unquote(parts.path.rpartition("/")[2]))[-100:]

    def fetch(folder: Path) -> dict[str, Any]:
        hasher = hashlib.new(checksum[1] if checksum else "sha256")
        try:
            request = Request(quote(parts._replace(fragment="").geturl(), safe=string.punctuation))
            request.add_header("User-Agent", "lm-modules")
            response = urlopen(request, timeout=60)
        except (OSError, HTTPException, ValueError) as error:
            raise UserError(f"Cannot download {shown}: {error}. Check the address, or give a local file.") from None
        expected = response.length
        bar = tqdm(desc="Downloading", total=expected, unit="B", unit_scale=True, leave=False)
        with response, bar, (folder / name).open("wb") as file:
            while block := _read(response, shown):
                file.write(block)
                hasher.update(block)
                bar.update(len(block))
            if expected is not None and file.tell() != expected:
                raise UserError(f"The download of {shown} ended at byte {file.tell():,} of {expected:,}. Run again.")
        if checksum and hasher.hexdigest() != checksum[2]:
            raise UserError(
                f"{shown} has the {checksum[1]} checksum {hasher.hexdigest()}, not {checksum[2]}. "
                "The download was discarded. Check the address and the checksum."
            )
        return {}

    return cached("downloads", digest(url), fetch)[0] / name


def _read(response: Any, shown: str) -> bytes:
    try:
        return response.read(1 << 18)
    except (OSError, HTTPException) as error:
        raise UserError(f"The download of {shown} broke off ({error!r}). Run again.") from None
