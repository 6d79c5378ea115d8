"""How earlier releases read files. It is kept only because a run resumes on the very same tokens or not at all."""

import re
from pathlib import PurePath

from .source import looks_binary

_SPLIT_WORDS_OF_READING_1 = {
    "train": "train",
    "val": "validation",
    "valid": "validation",
    "validation": "validation",
    "dev": "validation",
    "test": "test",
}


def split_in_reading_1(path: PurePath) -> str | None:
    """The split that `data.reading: 1` gives a file: that of the last word in its path that names one."""
    for word in reversed(re.findall("[a-z]+", path.as_posix().lower())):
        if word in _SPLIT_WORDS_OF_READING_1:
            return _SPLIT_WORDS_OF_READING_1[word]
    return None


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
