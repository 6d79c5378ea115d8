"""Recognise a file's format by its content."""

import codecs
import json
import re
import warnings
from dataclasses import replace
from pathlib import Path, PurePosixPath

from ...errors import UserError
from .folders import CSV_SUFFIXES, JSON_SUFFIXES, TOKEN_SUFFIXES, choose_corpus
from .source import Source, content_suffix, zip_members
from .stream import TokenFile
from .token_files import TOKEN_FORMATS, TOKEN_MAGICS, open_token_file

_RWKV_LM_TEXT = ("utf-8", "utf-16le")  # RWKV-LM's names for plain text in these encodings.
_SOURCE_FORMATS = ("text", "jsonl", "csv", "tsv", "parquet", "arrow", *_RWKV_LM_TEXT)
FORMATS = ("auto", *_SOURCE_FORMATS, *TOKEN_FORMATS)

_HEAD_BYTES = 1 << 16  # How much of a file decides its format.
_TABLE_MAGICS = {"parquet": rb"PAR1[\x00-\x1f]", "arrow": rb"ARROW1\0\0|(?s:\xff\xff\xff\xff...\0)"}
_ZIP_MAGICS = (b"PK\x03\x04", b"PK\x05\x06")
_BYTE_ORDER_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32le",  # Before UTF-16LE's mark, with which it begins.
    codecs.BOM_UTF32_BE: "utf-32be",
    codecs.BOM_UTF8: "utf-8",
    codecs.BOM_UTF16_LE: "utf-16le",
    codecs.BOM_UTF16_BE: "utf-16be",
}
_JSON_START = re.compile(r'\s*(?P<array>\[\s*)?\{\s*"[^"\n]*"\s*:')
# A line of column names, one of which is usual for examples or documents. Excel saves such files as .txt.
_CSV_HEADER = re.compile(r'(?=.*\b(?:text|prompt|instruction|question)\b)"?\w*"?([,;\t])("?\w+"?\1)*"?\w+"?[\r\n]')
_CONTROLS = re.compile("[\x00-\x07\x0e-\x19\x1c-\x1f]")  # Text may hold backspace, white space, Ctrl-Z and escape.
_NOT_TEXT = {
    rb"%PDF-": "is a PDF. Extract its text first",
    rb"\{\\rtf1": "is an RTF document. Save it as plain text",
    rb"(?s).{257}ustar[ \0]": "is a tar archive. Unpack it and give the folder",
}


def check_format(format: str, encoding: str | None) -> None:
    """Refuse a `data.format` or a `data.encoding` that does not exist."""
    if format not in FORMATS:
        raise UserError(f"data.format is {format!r}. Choose from {', '.join(FORMATS)}.")
    try:
        b"a".decode(encoding or "utf-8", "ignore")
    except (LookupError, ValueError):
        raise UserError(f"data.encoding is {encoding!r}, which Python does not know. Try utf-8 or cp1252.") from None


def recognise(
    path: Path, format: str, encoding: str | None, any_bytes: bool, reading: int = 2
) -> list[TokenFile | Source]:
    """What a file holds: token ids, one source, or a source for each data file in a zip archive.

    Args:
        format, encoding, reading: The data's settings of these names.
        any_bytes: Whether content that is not text passes as text, as it does for the byte tokenizer.
    """
    try:
        with path.open("rb") as file:
            magic = file.read(8)
        if not magic:
            raise UserError(f"{path} is empty. Check how it was written or copied.")
        if format not in _SOURCE_FORMATS:
            tokens = open_token_file(path, magic, format)
            if tokens:
                return [replace(tokens, hash_all=reading > 1)]
    except OSError as error:
        raise UserError(f"Cannot read {error.filename or path}: {error.strerror}.") from None
    whole = Source(path, size=path.stat().st_size)
    for table_format, pattern in _TABLE_MAGICS.items():
        if format == table_format or (format == "auto" and re.match(pattern, magic)):
            return [replace(whole, format=table_format)]
    sources = _data_members(path) if magic.startswith(_ZIP_MAGICS) else [whole]
    return [_recognise_text(source, format, encoding, any_bytes, reading) for source in sources]


def _data_members(archive: Path) -> list[Source]:
    members = {PurePosixPath(name): Source(archive, name, size=size) for name, size in zip_members(archive).items()}
    if any(path.name in ("[Content_Types].xml", "mimetype", "data.pkl") for path in members):
        raise UserError(f"{archive} is an office document, an e-book or a PyTorch file. Save its text as .txt first.")
    chosen, _ = choose_corpus({path: member.size for path, member in members.items()}, archive.with_suffix(""), archive)
    if not chosen:
        raise UserError(f"The archive {archive} holds no data files.")
    return [members[path] for path in chosen]


def _recognise_text(source: Source, format: str, encoding: str | None, any_bytes: bool, reading: int) -> Source:
    """The source with its encoding and its format: plain text, JSON, CSV or TSV, any of which may be compressed."""
    head = next(source.blocks(_HEAD_BYTES), b"")
    if not encoding and format in _RWKV_LM_TEXT:
        encoding = format
    declared = next((name for mark, name in _BYTE_ORDER_MARKS.items() if head.startswith(mark)), encoding)
    source = replace(source, encoding=declared or _guess_encoding(head))
    try:
        text = codecs.getincrementaldecoder(source.encoding)("replace").decode(head).removeprefix("\ufeff")
    except UnicodeError as error:  # Python's `utf-16` and `utf-32` insist on a byte-order mark.
        raise UserError(f"{source}: {error}. Give data.encoding with its byte order, as in utf-16le.") from None

    suffix = content_suffix(PurePosixPath(source.member or source.path.name))
    if format == "auto":
        source = replace(source, format=_text_format(suffix, text, reading))
    elif format in ("jsonl", "csv", "tsv"):
        source = replace(source, format=format)
    is_decoded = source.format != "text" or not any_bytes
    if format == "auto":
        _refuse_other_files(source, head, suffix, is_decoded)
    if _looks_binary(text) and not any_bytes:
        raise UserError(
            f"{source} is not {source.encoding.upper()} text. For raw token ids set data.format to uint16 or uint8; "
            "for other text set data.encoding; for any bytes as they are set data.tokenizer to byte."
        )
    if is_decoded and not declared and source.encoding != "utf-8":
        warnings.warn(
            f"{source} is not UTF-8 and has no byte-order mark. It is read as {source.encoding.upper()}, which is a "
            "guess. State its encoding in data.encoding, or save it as UTF-8.",
            stacklevel=2,
        )
    return source


def _guess_encoding(head: bytes) -> str:
    """UTF-8, or UTF-16 without a byte-order mark. Stored runs on such files have no `data.encoding` to go by."""
    as_utf8 = head.decode("utf-8", "replace")
    # Spaces, digits and line ends put zero bytes into UTF-16 in any script.
    if b"\0" in head and ("\ufffd" in as_utf8[:-1] or _looks_binary(as_utf8)):
        texts = {encoding: head.decode(encoding, "ignore") for encoding in ("utf-16le", "utf-16be")}
        best = max(texts, key=lambda encoding: len(texts[encoding].encode("ascii", "ignore")))
        if not _looks_binary(texts[best]) and re.search(r"[ \n\w]", texts[best], re.ASCII):
            return best
    return "utf-8"


def _looks_binary(text: str) -> bool:
    return len(_CONTROLS.findall(text)) > 1 + len(text) // 50


def _refuse_other_files(source: Source, head: bytes, suffix: str, is_decoded: bool) -> None:
    """Refuse the kinds of file that people mistake for a corpus."""
    if head.startswith(b"version https://git-lfs"):
        raise UserError(f"{source} is a Git LFS pointer. Run `git lfs pull` to fetch the data.")
    for pattern, complaint in _NOT_TEXT.items():
        if is_decoded and re.match(pattern, head):
            raise UserError(f"{source} {complaint}.")
    if suffix in (*TOKEN_SUFFIXES, ".parquet", ".arrow") or head.startswith(TOKEN_MAGICS):
        raise UserError(
            f"{source} is compressed or damaged. Token, Parquet and Arrow files are read in place: unpack it."
        )


def _text_format(suffix: str, head: str, reading: int) -> str:
    if suffix in JSON_SUFFIXES or _starts_with_json_record(head):
        return "jsonl"
    if suffix in CSV_SUFFIXES:
        return suffix.removeprefix(".")
    header = head[:1000] if reading == 1 else head[:1000].lower()
    return "csv" if _CSV_HEADER.match(header) else "text"


def _starts_with_json_record(head: str) -> bool:
    """Whether this is JSON, and not prose or code that merely opens like it."""
    match = _JSON_START.match(head)
    if not match:
        return False
    try:
        _, end = json.JSONDecoder(strict=False).raw_decode(head, head.index("{"))
    except (ValueError, RecursionError):
        return match["array"] is not None or "\n" not in head.strip()  # The record may be longer than the head.
    following = head[end:].lstrip(" \t\r\n\ufeff")
    return following[:1] in ("", "{", ",", "]")
