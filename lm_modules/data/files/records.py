"""The records of a JSON, CSV, TSV, Parquet or Arrow file, one at a time and as the file has them."""

import csv
import json
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from itertools import chain
from typing import Any, NoReturn

from ...errors import UserError
from .source import Source

MAX_SIZE = 1 << 26  # Characters of one record.
MAX_DEPTH = 100
MAX_COLUMNS = 16_384  # As many as a spreadsheet has.

_ROWS_AT_ONCE = 256
_JSON = json.JSONDecoder(strict=False)  # A tab typed inside a string is unambiguous.
# Files joined by `cat` keep their byte-order marks, and DOS's `copy` adds Ctrl-Z.
_BLANK = " \t\n\ufeff\x1a\xa0"
_NOT_BLANK = re.compile(f"[^{_BLANK}]")

NumberedRecords = Iterator[tuple[int, Any]]  # Each record with its line or row, counted from 1.


def read_records(
    source: Source, is_message: Callable[[Any], bool] | None = None, keeps_dates: bool = False
) -> NumberedRecords:
    """The records of a file. A JSON array holds records, but is itself one if `is_message` accepts its first item.

    A table's dates and times are dropped, or with `keeps_dates` become text, since Python has no type for nanoseconds.
    """
    if source.is_table:
        return _table_rows(source, keeps_dates)
    blocks = source.text()
    head = ""
    for block in blocks:
        head += block
        if len(head) >= 4096:
            break
    blocks = chain([head], blocks)
    if source.is_csv:
        return _csv_rows(source, _split_lines(source, blocks), head)
    if re.match(r"\s*(\[|\{\s*\n)", head):  # An array, or objects spread over many lines as `jq` prints them.
        return _json_values(source, blocks, is_message)
    return _json_lines(source, _split_lines(source, blocks))


def text_lines(source: Source) -> Iterator[str]:
    """The lines of a text file, without their line ends."""
    return _split_lines(source, source.text())


def place(source: Source, number: int) -> str:
    """A record's file and its line or row, for a message."""
    return f"{source}, {'row' if source.is_table else 'line'} {number}"


@contextmanager
def at_record(source: Source, number: int) -> Iterator[None]:
    """Put a record's place before the message of an error that is raised within."""
    try:
        yield
    except UserError as error:
        raise UserError(f"{place(source, number)}: {error}") from None
    except RecursionError:
        raise UserError(f"{place(source, number)}: the JSON in one of its strings is nested too deep.") from None


def _split_lines(source: Source, blocks: Iterable[str]) -> Iterator[str]:
    unfinished, number = "", 1
    for block in chain(blocks, ["\n"]):
        lines = block.split("\n")
        lines[0] = unfinished + lines[0]
        _check_size(len(lines[0]), source, number)
        unfinished = lines.pop()
        number += len(lines)
        yield from lines


def _check_size(size: int, source: Source, number: int) -> None:
    if size > MAX_SIZE:
        raise UserError(
            f"{place(source, number)}: the record is longer than {MAX_SIZE:,} characters. "
            "Split it, or save it as a text file, which has no limit."
        )


def _json_lines(source: Source, lines: Iterable[str]) -> NumberedRecords:
    for number, line in enumerate(lines, 1):
        line = line.strip(_BLANK)
        if not line:
            continue
        try:
            record, end = _JSON.raw_decode(line)
            if end < len(line) and line[end:].strip() != ",":
                raise json.JSONDecodeError("More follows the record", line, end)
            _check_depth(record)
        except (ValueError, RecursionError) as error:
            _refuse_json(source, number, error)
        yield number, record


def _json_values(source: Source, blocks: Iterator[str], is_message: Callable[[Any], bool] | None) -> NumberedRecords:
    """The values at the top level, and the items of the arrays there.

    `json.load` would hold the whole file in memory on every rank, and at every start: the first records decide which
    tokens to look for in the cache.
    """
    text, position, line, in_array = "", 0, 1, False
    wanted = 0  # A value that is cut off is parsed again only from twice the text, which keeps the work linear.
    for block in chain(filter(None, blocks), [""]):
        text, position = text[position:] + block, 0
        if block and len(text) < wanted:
            continue
        try:
            while match := _NOT_BLANK.search(text, position):
                line += text.count("\n", position, match.start())
                position, end = match.span()
                if in_array and match[0] in ",]":
                    in_array = match[0] == ","
                elif match[0] == "[" and not in_array and not (is_message and is_message(_first_object(text, end))):
                    in_array = True
                else:
                    value, end = _JSON.raw_decode(text, position)
                    _check_depth(value)
                    _check_size(end - position, source, line)
                    yield line, value
                    line += text.count("\n", position, end)
                position = end
        except json.JSONDecodeError as error:
            is_cut_off = error.msg.startswith("Unterminated") or error.pos > len(text) - 16
            if not (is_cut_off and block):
                _refuse_json(source, line + text.count("\n", position, error.pos), error)
        except UserError:
            raise
        except (ValueError, RecursionError) as error:
            _refuse_json(source, line, error)
        _check_size(len(text) - position, source, line)
        wanted = min(2 * (len(text) - position), MAX_SIZE)
    if in_array:
        line += text.count("\n", position)
        raise UserError(f"{place(source, line)}: the JSON array has no end. The file is truncated.")


def _first_object(text: str, start: int) -> Any:
    """The first item of an array whose items begin at `start`, if that is an object."""
    match = _NOT_BLANK.search(text, start)
    if match and match[0] != "{":
        return None
    return _JSON.raw_decode(text, match.start() if match else len(text))[0]


def _check_depth(value: Any) -> None:
    """Raise a RecursionError for a value nested beyond `MAX_DEPTH`, as the parser does for a far deeper one."""
    level = [value] if type(value) in (dict, list) else []
    for _ in range(MAX_DEPTH):
        next_level = []
        for parent in level:
            children = parent.values() if type(parent) is dict else parent
            next_level += [child for child in children if type(child) is dict or type(child) is list]
        if not next_level:
            return
        level = next_level
    raise RecursionError


def _refuse_json(source: Source, number: int, error: Exception) -> NoReturn:
    where, reason = place(source, number), str(error)
    if isinstance(error, RecursionError):
        raise UserError(f"{where}: the record is nested more than {MAX_DEPTH} deep.") from None
    if isinstance(error, json.JSONDecodeError):
        where += f", column {error.colno}"
        reason = error.msg.removesuffix(" at").removesuffix(" starting")
    raise UserError(
        f"{where}: broken JSON ({reason}). "
        "Mend or remove that record, or set data.format to text if the file is not JSON."
    ) from None


def _csv_rows(source: Source, lines: Iterable[str], head: str) -> NumberedRecords:
    """The rows under the header, as dicts of strings. `head`, the start of the text, decides the dialect."""
    csv.field_size_limit(max(MAX_SIZE, csv.field_size_limit()))
    reader = csv.reader((line + "\n" for line in lines), strict=True, **_csv_dialect(head, source.format))
    header: list[str] = []
    line = 1
    try:
        for cells in reader:
            is_blank = not "".join(cells).strip(" \t\x1a")
            if is_blank or (line == 1 and cells[0] == "sep="):  # `sep=;` tells Excel the separator.
                pass
            elif not header:
                _check_columns(len(cells), source)
                header = [cell.strip() for cell in cells]
                for name, count in Counter(header).items():
                    if name and count > 1:
                        raise csv.Error(f"two columns are named {name[:40]!r}")
            elif [cell.strip("\ufeff ") for cell in cells] != header:  # Files joined by `cat` repeat their header.
                yield line, _csv_record(header, cells)
            line = reader.line_num + 1
    except csv.Error as error:
        raise UserError(
            f"{source}, line {line}: broken {source.format.upper()} ({error}). The first line must name the columns, "
            "and a cell with a separator, a line end or a quote must be in quotes, with its own quotes doubled. "
            "Mend the file, or set data.format to text."
        ) from None


def _csv_record(header: list[str], cells: list[str]) -> dict[str, str]:
    """A row may be longer or shorter than the header only by empty cells or unnamed columns."""
    if any(header[len(cells) :]) or any(cells[len(header) :]):
        raise csv.Error(f"the row has {len(cells)} cells, and the header {len(header)}")
    record = {}
    for column, (name, cell) in enumerate(zip(header, cells, strict=False)):
        if name:
            record[name] = cell
        elif cell and not (column == 0 and cell.isdecimal()):  # pandas saves its index in an unnamed first column.
            raise csv.Error("a column with content has no name")
    return record


def _csv_dialect(head: str, format: str) -> dict[str, Any]:
    first_line = head.lstrip("\n").partition("\n")[0]
    header = re.sub(r'"[^"]*"', "", first_line)
    # In much of the world, a spreadsheet's CSV has semicolons. On a tie the format's own separator wins.
    separators = "\t,;" if format == "tsv" else ",;\t"
    delimiter = max(separators, key=header.count)
    # After a header "a, b" the space belongs to the separator. After "a,b" it would be the start of an answer.
    dialect: dict[str, Any] = {"delimiter": delimiter, "skipinitialspace": f"{delimiter} " in header}
    if delimiter == "\t" and "\t" in header and _quotes_are_text(head.split("\n")[:-1]):
        dialect["quoting"] = csv.QUOTE_NONE
    return dialect


def _quotes_are_text(lines: list[str]) -> bool:
    """Whether this TSV never quotes its cells, like many published data sets. Each line is then one whole row."""
    if len({line.count("\t") for line in lines if line}) > 1:
        return False
    try:
        rows = list(csv.reader(lines, delimiter="\t", strict=True))
    except csv.Error:
        return True
    return len(rows) < len(lines)


def _check_columns(count: int, source: Source) -> None:
    if count > MAX_COLUMNS:
        raise UserError(f"{source} has {count:,} columns, and the limit is {MAX_COLUMNS:,}. Keep fewer.")


def _table_rows(source: Source, keeps_dates: bool) -> NumberedRecords:
    """The rows of a Parquet or an Arrow file."""
    import pyarrow

    number = 0
    try:
        with source.path.open("rb") as stream:
            for batch in _record_batches(stream, source.format):
                _check_columns(batch.num_columns, source)
                if source.on_read:
                    source.on_read(stream.tell())
                for record in _batch_rows(batch, keeps_dates):
                    number += 1
                    yield number, record
    except UserError:
        raise
    except (pyarrow.ArrowException, OSError, ValueError, RecursionError) as error:
        kind = source.format.capitalize()
        raise UserError(f"{source} is damaged or truncated {kind}, after row {number} ({error}).") from None


def _record_batches(stream: Any, format: str) -> Iterable[Any]:
    import pyarrow.ipc
    import pyarrow.parquet

    if format == "parquet":
        file = pyarrow.parquet.ParquetFile(stream, buffer_size=1 << 20, pre_buffer=False)
        return file.iter_batches(_ROWS_AT_ONCE, use_threads=False)
    if stream.peek(6).startswith(b"ARROW1"):
        file = pyarrow.ipc.open_file(stream)
        return map(file.get_batch, range(file.num_record_batches))
    return pyarrow.ipc.open_stream(stream)  # What `save_to_disk` writes.


def _batch_rows(batch: Any, keeps_dates: bool) -> Iterator[dict[str, Any]]:
    import pyarrow

    dates = {i: column.name for i, column in enumerate(batch.schema) if pyarrow.types.is_temporal(column.type)}
    if keeps_dates:
        for index, name in dates.items():
            batch = batch.set_column(index, name, batch.column(index).cast(pyarrow.string()))
    else:
        batch = batch.select([i for i in range(batch.num_columns) if i not in dates])
    batch.validate(full=True)  # Arrow's readers trust a file's offsets.
    json_columns = [column for column in batch.schema if "arrow.json" in str(column.type)]
    for start in range(0, len(batch), _ROWS_AT_ONCE):
        for record in batch.slice(start, _ROWS_AT_ONCE).to_pylist():
            for column in json_columns:
                record[column.name] = _parse_json_cells(record[column.name], column.type)
            yield record


def _parse_json_cells(value: Any, arrow_type: Any) -> Any:
    """`datasets` stores values of mixed types, such as messages with tool calls, as strings of JSON."""
    if value is None or "arrow.json" not in str(arrow_type):
        return value
    if isinstance(value, list):
        return [_parse_json_cells(item, arrow_type.value_type) for item in value]
    if isinstance(value, dict):
        return {name: _parse_json_cells(item, arrow_type.field(name).type) for name, item in value.items()}
    return json.loads(value)
