"""Bytes to text, whatever editor saved them."""

import codecs
import io
import re
from collections.abc import Iterable, Iterator

from ...errors import UserError

# UTF-32LE's mark begins with UTF-16LE's, so the order matters.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32le",
    codecs.BOM_UTF32_BE: "utf-32be",
    codecs.BOM_UTF8: "utf-8",
    codecs.BOM_UTF16_LE: "utf-16le",
    codecs.BOM_UTF16_BE: "utf-16be",
}
_CONTROLS = re.compile("[\x00-\x07\x0e-\x19\x1c-\x1f]")  # Text may hold backspace, white space, Ctrl-Z and escape.


def detect_encoding(head: bytes, stated: str | None = None) -> str:
    """The encoding of a file that starts with `head`: its mark's, else the stated one, else UTF-16 or UTF-8."""
    for mark, encoding in _MARKS.items():
        if head.startswith(mark):
            return encoding
    if stated:
        return stated
    # Spaces, digits and line ends put zero bytes into UTF-16 in any script.
    if b"\0" in head and not _is_utf8_text(head):
        readings = {encoding: head.decode(encoding, "ignore") for encoding in ("utf-16le", "utf-16be")}
        best = max(readings, key=lambda encoding: len(readings[encoding].encode("ascii", "ignore")))
        if not is_binary(readings[best]) and re.search(r"[ \n\w]", readings[best], re.ASCII):
            return best
    return "utf-8"


def _is_utf8_text(head: bytes) -> bool:
    text = head.decode("utf-8", "replace")
    return "\ufffd" not in text[:-1] and not is_binary(text)


def is_binary(head: str) -> bool:
    """Whether there are more control characters than a text would have."""
    return len(_CONTROLS.findall(head)) > 1 + len(head) // 50


def decode_blocks(blocks: Iterable[bytes], encoding: str, name: str, remedy: str) -> Iterator[str]:
    """Decode a stream, without its byte-order mark and with every line end as LF."""
    decoder = codecs.getincrementaldecoder(encoding)()
    newlines = io.IncrementalNewlineDecoder(None, translate=True)
    offset, line, started = 0, 1, False
    for block in _with_end(blocks):
        offset += len(block)
        try:
            text = newlines.decode(decoder.decode(block, not block), not block)
        except UnicodeDecodeError as error:
            line += error.object[: error.start].decode(encoding, "ignore").count("\n")
            position = offset - len(error.object) + error.start
            raise UserError(
                f"{name}, line {line}, byte {position}: not valid {encoding.upper()} ({error.reason}). {remedy}"
            ) from None
        if text and not started:
            text, started = text.removeprefix("\ufeff"), True
        line += text.count("\n")
        if text:
            yield text


def is_legacy(encoding: str) -> bool:
    return not codecs.lookup(encoding).name.startswith("utf")


def refuse_utf8(blocks: Iterable[bytes], encoding: str, name: str) -> Iterator[bytes]:
    """Pass on blocks that are said to have a legacy encoding. Most of those would garble UTF-8 without an error."""
    decoder = codecs.getincrementaldecoder("utf-8")()
    valid, plain = True, True
    for block in _with_end(blocks):
        try:
            if valid:
                decoder.decode(block, not block)
        except UnicodeDecodeError:
            valid = False
        plain = plain and block.isascii()
        yield block
    if valid and not plain:
        raise UserError(
            f"{name} is UTF-8, which data.encoding ({encoding}) would garble. "
            "Save the other files as UTF-8 too and leave data.encoding out, or save this one with a byte-order mark."
        )


def _with_end(blocks: Iterable[bytes]) -> Iterator[bytes]:
    yield from filter(None, blocks)
    yield b""


def decode_text(content: bytes, name: str) -> str:
    """The text of a whole file in UTF-8, UTF-16 or UTF-32, with or without a mark. `name` is for messages."""
    return "".join(decode_blocks([content], detect_encoding(content[:65536]), name, "Save the file as UTF-8."))
