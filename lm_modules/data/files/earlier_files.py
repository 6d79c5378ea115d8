"""How earlier releases read files. It is kept only because a run resumes on the very same tokens or not at all."""

import re
from pathlib import PurePath

from .source import looks_binary


def split_word_in_reading_1(path: PurePath) -> str:
    """The last word of a path that names a split under `data.reading: 1`. It is empty if there is none."""
    known = ("train", "val", "valid", "validation", "dev", "test")
    words = re.findall("[a-z]+", path.as_posix().lower())
    return next((word for word in reversed(words) if word in known), "")


def unmarked_utf16(head: bytes) -> str | None:
    """`utf-16le` or `utf-16be`, if a file that starts with `head` and has no byte-order mark was read as that.

    The commands of those runs have no `data.encoding`, and a run is found only by the fingerprint of its open data.
    """
    if b"\0" not in head:  # Spaces, digits and line ends put zero bytes into UTF-16 in any script.
        return None
    as_utf8 = head.decode("utf-8", "replace")
    if "\ufffd" not in as_utf8[:-1] and not looks_binary(as_utf8):
        return None
    texts = {encoding: head.decode(encoding, "ignore") for encoding in ("utf-16le", "utf-16be")}
    with_most_ascii = max(texts, key=lambda encoding: len(texts[encoding].encode("ascii", "ignore")))
    text = texts[with_most_ascii]
    if looks_binary(text) or not re.search(r"[ \n\w]", text, re.ASCII):
        return None
    return with_most_ascii
