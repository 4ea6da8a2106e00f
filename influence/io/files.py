"""Opening of input files: decompression, decoding, and listing the part files of a directory or glob pattern."""

import bz2
import codecs
import gzip
import io
import lzma
import os
import re
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import IO, Any, NamedTuple
from urllib.parse import unquote

from influence.errors import OptionError, TableError
from influence.io.paths import expand_glob
from influence.runtime import reject_forked_process

MAX_LINE_LENGTH = 1 << 24  # In characters.
DECOMPRESSORS: dict[bytes, Any] = {rb"\x1f\x8b": gzip.open, rb"BZh\d(1AY|\x17rE)": bz2.open, rb"\xfd7zXZ": lzma.open}


class InputFile(NamedTuple):
    """An open file."""

    path: Path
    suffix: str  # The lowercase extension of the decompressed content.
    content: Any  # The decompressed bytes, as a buffered stream.
    raw: IO[bytes]  # The file on disk. It is `content` unless the file is compressed.

    def decode(self, encoding: str | None = None) -> IO[str]:
        """Return the content as text with any line endings. Invalid bytes are decoded as lone surrogates."""
        try:
            is_utf8 = encoding is None or codecs.lookup(encoding).name == "utf-8"
            return io.TextIOWrapper(self.content, "utf-8-sig" if is_utf8 else encoding, "surrogateescape")
        except LookupError:
            raise OptionError(f"`encoding` is {encoding!r}: give a text encoding, such as cp1252 or utf-16") from None


@contextmanager
def open_file(path: Path) -> Iterator[InputFile]:
    """Open a file, which may be compressed with gzip, bzip2 or xz, or be the only member of a zip archive.

    Raises:
        TableError: If the file cannot be opened or decompressed.
    """
    reject_forked_process()
    name = re.sub(r"\.(gz|bz2|xz)$", "", path.name.lower())
    try:
        with ExitStack() as stack:
            content = raw = stack.enter_context(path.open("rb"))
            if name.endswith(".zip"):
                archive = stack.enter_context(zipfile.ZipFile(raw))
                name = _get_only_member(archive, path)
                content = stack.enter_context(archive.open(name))  # type: ignore[arg-type]
            for signature, open_compressed in DECOMPRESSORS.items():
                if re.match(signature, content.peek(8)):
                    content = stack.enter_context(open_compressed(content))
            yield InputFile(path, Path(name).suffix.lower(), content, raw)
    except (OSError, EOFError, zlib.error, lzma.LZMAError, zipfile.BadZipFile, NotImplementedError) as error:
        if isinstance(error, OSError) and error.strerror:
            raise TableError(f"{path} cannot be opened ({error.strerror}): check the path") from None
        raise TableError(f"{path} cannot be decompressed ({error}): export or copy it again") from None


def _get_only_member(archive: zipfile.ZipFile, path: Path) -> str:
    names = [name for name in archive.namelist() if not name.endswith("/") and not _is_metadata(name)]
    if len(names) != 1:
        raise TableError(f"{path} holds {len(names)} files, not one: unzip it, and give a file or the directory")
    if archive.getinfo(names[0]).flag_bits & 1:
        raise TableError(f"{path} is encrypted: unzip it")
    return names[0]


def read_lines(file: IO[str], min_characters: int, source_name: str, first_line_number: int) -> str:
    """Read `min_characters` characters and the rest of that line. Return newline-terminated text, or "" at the end.

    Raises:
        TableError: If the last line exceeds `MAX_LINE_LENGTH`, or the text is not in the file's encoding.
    """
    encoding = str(getattr(file, "encoding", None) or "utf-8").upper().removesuffix("-SIG")
    fix = "give its `encoding`, such as cp1252 or utf-16"
    try:
        text = file.read(min_characters)
        line_remainder = file.readline(MAX_LINE_LENGTH + 1)
    except UnicodeError:
        raise TableError(f"{source_name} is not {encoding} text: {fix}") from None
    text += line_remainder
    if len(line_remainder) > MAX_LINE_LENGTH:
        line_number = first_line_number + text.count("\n", 0, -1)
        raise TableError(
            f"{source_name}, line {line_number} is over the limit of {MAX_LINE_LENGTH:,} characters: "
            "give one row a line"
        )
    if ("\0" in text or not text.isascii()) and (invalid := re.search("[\0\udc80-\udcff]", text)):
        line_number = first_line_number + text.count("\n", 0, invalid.start())
        raise TableError(f"{source_name}, line {line_number}: this is not {encoding} text: {fix}")
    if encoding != "UTF-8" and not text.isascii():
        # Most encodings accept UTF-8 bytes, and the resulting ids would match none of another table or an exclusion.
        with suppress(UnicodeError):
            if not text.encode(encoding).decode().isascii():
                fix = "give `encoding='utf-8'`, save all text tables in one encoding, or use Parquet for this one"
                raise TableError(f"{source_name} is UTF-8 text, but `encoding` is {encoding}: {fix}")
    return text + "\n" if text and not text.endswith("\n") else text


def read_all_lines(file: IO[str], source_name: str) -> str:
    """Return the whole text, with the checks of `read_lines`."""
    chunks = []
    line_number = 1
    while chunk := read_lines(file, MAX_LINE_LENGTH, source_name, line_number):
        chunks.append(chunk)
        line_number += chunk.count("\n")
    return "".join(chunks)


def list_part_files(path: Path) -> dict[Path, dict[str, str | None]]:
    """Return the sorted files of a directory or glob pattern, each with the values of its `column=value` directories.

    Raises:
        TableError: If there is no part, a part is inaccessible, or the parts belong to a table with a transaction log.
    """
    root, matches = expand_glob(path)
    entries = sorted({entry for match in matches for entry in (match, *match.rglob("*"))} - {root})
    for entry in (*entries, *root.glob("*"), *root.glob("../_delta_log")):
        if re.fullmatch(r"_delta_log|\.hoodie|.*\.metadata\.json", entry.name):
            raise TableError(
                f"{entry} indicates a Delta, Hudi or Iceberg table, whose parts keep deleted rows: export the table"
            )
    parts = {}
    for entry in entries:
        relative_path = entry.relative_to(root)
        if _is_metadata(str(relative_path)):
            continue
        if entry.is_file():
            pairs = [map(unquote, name.split("=", 1)) for name in relative_path.parts[:-1] if "=" in name]
            parts[entry] = {column: None if value == "__HIVE_DEFAULT_PARTITION__" else value for column, value in pairs}
        elif entry.is_symlink() or not os.access(entry, os.R_OK | os.X_OK):
            raise TableError(
                f"{entry} is a broken link, a link to a directory, or unreadable: replace it by files or file links"
            )
    if not parts:
        cause = "is a directory without part files" if path.is_dir() else "matches no file"
        raise TableError(f"{path} {cause}: give the table's file")
    return parts


def _is_metadata(relative_path: str) -> bool:
    """Return whether a component of the path begins with `.`, `_` or README."""
    return bool(re.search(r"(?i)(^|/)([._]|readme)", relative_path))
