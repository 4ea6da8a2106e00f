"""Dictionary encoding of id columns that are too long to keep in memory as text.

Batches of ids are stored as int32 codes, which are finally mapped to indices in a vocabulary.
"""

from array import array
from uuid import UUID

import numpy as np
import polars as pl

from influence.errors import TableError
from influence.io.cells import INTEGER_FLOAT_PATTERN

MAX_DENSE_ID = 1 << 25  # Integer ids below this use a lookup table instead of hashing.
MAX_TABLE_ENTRIES_PER_ROW = 64  # Bounds the lookup table's size relative to the batch's.
BLOCK_ROWS = 1 << 22
SAVETXT_INTEGER_PATTERN = r"^\d\.\d{18}e\+(0\d|1[0-4])$"  # The default format of numpy.savetxt, below 10**15.
# Lowercase ids that exports write for nobody, but that may be someone's name.
NULL_WORDS = ["na", "n/a", "nan", "nat", "null", "none", "nil", "undefined"]
PLACEHOLDER_WORDS = [*NULL_WORDS, "unknown", "anonymous", "guest", "not set", "-", "?", "-1", str(UUID(int=0))]
MIN_PLACEHOLDER_ROWS = 10


class IdColumn:
    """Accumulates one id column, assigning each distinct id a code when it first occurs."""

    def __init__(self) -> None:
        self.dtype: pl.DataType | None = None  # Of the first batch.
        self._code_count = 0
        # polars discards categories that no series references.
        self._category_owner = pl.Series(dtype=pl.Categorical(pl.Categories.random()))
        self._code_table = np.zeros(0, np.int32)  # Code + 1 for each small integer id, or 0 if it has no code yet.
        self._has_float_batch = False  # Whether some batch contained only ids such as `12.0`.
        self._codes = array("i")  # Grows in place, which avoids the peak memory of a concatenation.
        self._has_only_integers = True  # Whether every batch had an integer dtype, or small integers as text.
        self._unique_ids: pl.Series | None = None

    def append_ids(self, ids: pl.Series) -> None:
        """Append a batch of string or integer ids. Null gets the code -1."""
        self.dtype = self.dtype or ids.dtype
        self._unique_ids = None
        integers = _parse_small_integers(ids)
        if integers is None:
            self._has_only_integers &= ids.dtype.is_integer()
            # Testing the first id spares most batches the full scan.
            if ids.dtype == pl.String and ids[:1].str.contains(INTEGER_FLOAT_PATTERN).any():
                self._has_float_batch |= ids.str.contains(INTEGER_FLOAT_PATTERN).all()
            self._codes.frombytes(self._encode_ids(ids).view(np.uint8).data)
            return
        table_size = int(integers.max()) + 1
        if table_size > len(self._code_table):
            self._code_table = np.pad(self._code_table, (0, table_size - len(self._code_table)))
        codes = self._code_table.take(integers)
        new_rows = np.flatnonzero(codes == 0)
        if len(new_rows):
            new_ids = pl.Series(integers[new_rows]).unique()
            self._code_table[new_ids.to_numpy()] = self._encode_ids(new_ids) + 1
            codes[new_rows] = self._code_table.take(integers[new_rows])
        self._codes.frombytes((codes - 1).view(np.uint8).data)

    def _encode_ids(self, ids: pl.Series) -> np.ndarray:
        categorical = ids.cast(pl.String).cast(self._category_owner.dtype)
        self._category_owner = categorical.clear()
        codes = categorical.to_physical().cast(pl.Int32).fill_null(-1).to_numpy()
        self._code_count = max(self._code_count, int(codes.max(initial=-1)) + 1)
        return codes

    def _decode_ids(self) -> pl.Series:
        """Return the text of each code. `Categories.to_series` would loop over them in Python."""
        codes = pl.int_range(self._code_count, dtype=pl.UInt32, eager=True).rename("id")
        return codes.cat.to(self._category_owner.dtype).cast(pl.String)

    def get_unique_ids(self) -> pl.Series:
        """Return the id of each code. Two codes may share an id, because pandas writes the integer 12 as `12.0`.

        `12.0` becomes `12` if all ids are integral, or if a whole batch had that form and `12` also occurs.
        """
        if self._unique_ids is None:
            self._unique_ids = self._normalize_numbers(self._decode_ids())
        return self._unique_ids

    def _normalize_numbers(self, ids: pl.Series) -> pl.Series:
        if self._has_only_integers:
            return ids
        if ids[:1].str.contains(SAVETXT_INTEGER_PATTERN).any() and ids.str.contains(SAVETXT_INTEGER_PATTERN).all():
            numbers = ids.cast(pl.Float64)
            return numbers.cast(pl.Int64).cast(pl.String).zip_with(numbers == numbers.floor(), ids)
        all_integral = ids.str.contains(".0", literal=True).any() and ids.str.contains(r"^-?\d+(\.0+)?$").all()
        if not all_integral and not self._has_float_batch:
            return ids
        integers = ids.str.replace(INTEGER_FLOAT_PATTERN, "${1}")
        return integers if all_integral else integers.zip_with(integers.is_in(ids.implode()), ids)

    def reject_placeholders(self, column: str, source_name: str) -> None:
        """Raise `TableError` for one of `NULL_WORDS` among integer ids, or of `PLACEHOLDER_WORDS` among the top 1%."""
        if self._has_only_integers and "-1" not in self.get_unique_ids():
            return
        ids = self._decode_ids()
        is_word = ids.str.contains(f"(?i-u)^({'|'.join(map(pl.escape_regex, PLACEHOLDER_WORDS))})$")
        if not is_word.any():
            return
        row_counts = np.bincount(self._codes, minlength=len(ids))
        other_counts = row_counts[~is_word.to_numpy()]
        min_count = max(MIN_PLACEHOLDER_ROWS, np.quantile(other_counts, 0.99) if len(other_counts) else 0)
        has_integer_ids = len(other_counts) > 1 and ids.filter(~is_word).str.contains(r"^\d+(\.0)?$").all()
        for code in is_word.arg_true():
            if row_counts[code] >= min_count or (has_integer_ids and ids[code].lower() in NULL_WORDS):
                raise TableError(
                    f"{source_name}: the {column} {ids[code]!r}, in {row_counts[code]:,} row(s), marks a missing "
                    "value: remove those rows, or rename the id if it is real"
                )

    def map_to_indices(self, index_by_code: np.ndarray) -> np.ndarray:
        """Return `index_by_code[code]` for every row, or -1 for null. This overwrites the codes, so call it once."""
        codes = np.asarray(self._codes)
        lookup_table = np.append(index_by_code, -1).astype(np.int32)
        for start in range(0, len(codes), BLOCK_ROWS):
            block = slice(start, start + BLOCK_ROWS)
            codes[block] = lookup_table.take(codes[block])
        return codes


def _parse_small_integers(ids: pl.Series) -> np.ndarray | None:
    """Return the ids as uint32 if all are small integers in canonical form (not `007` or `+7`), and else None."""
    if not len(ids) or ids[:1].cast(pl.UInt32, strict=False).has_nulls():
        return None
    integers = ids.cast(pl.UInt32, strict=False)
    if integers.has_nulls():
        return None
    values = integers.to_numpy()
    if values.max() >= min(MAX_DENSE_ID, MAX_TABLE_ENTRIES_PER_ROW * len(ids)):
        return None
    has_prefix = ids.dtype == pl.String and ids.filter(ids < "1").ne("0").any()  # Signs and zeros sort before "1".
    return None if has_prefix else values
