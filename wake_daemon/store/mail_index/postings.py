"""The inverted index: for each term, the ordinals of the entries that have it.

Postings are grouped in segments of consecutive ordinals, so a query reads the newest segments and
stops when its page is full. FTS5 and GIN both read all postings of a prefix before the first
result. An ordinal is stored as one character, its offset in the segment, so SQL's string
functions append and remove it.
"""

import asyncio
from array import array
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

from wake_daemon.store.db import Transaction
from wake_daemon.store.mail_index.inserting import insert_in_chunks

SEGMENT_SIZE = 4_096
SEGMENT_GROWTH_FACTOR = 4
_FIRST_OFFSET_CODE_POINT = 0x4E00  # begins a range without NUL and surrogates
_LAST_CHARACTER = "\U0010ffff"


def build_filter_term(name: str, *values: str) -> str:
    """Return a term that no text has and that begins no other term, since spaces enclose it."""
    return f" {name}{values!a:.1200} "


def _encode_ordinal(ordinal: int) -> tuple[int, str]:
    segment, offset = divmod(ordinal, SEGMENT_SIZE)
    return segment, chr(_FIRST_OFFSET_CODE_POINT + offset)


def _decode_offsets(offsets: str) -> Sequence[int]:
    """Return the code points. Sets of them intersect twice as fast as sets of characters."""
    return array("H", offsets.encode("utf-16"))[1:]  # in native order, after a byte order mark


class NewPostings:
    """Postings that are not stored yet."""

    def __init__(self) -> None:
        self._segments: dict[int, dict[str, str]] = defaultdict(lambda: defaultdict(str))

    def add_terms(self, ordinal: int, terms: set[str]) -> None:
        segment, offset = _encode_ordinal(ordinal)
        offsets_by_term = self._segments[segment]
        for term in terms:
            offsets_by_term[term] += offset

    def iterate_rows(self) -> Iterator[tuple[int, str, str]]:
        for segment, offsets_by_term in self._segments.items():
            for term in sorted(offsets_by_term):
                yield segment, term, offsets_by_term[term]


async def add_postings(tx: Transaction, new_postings: NewPostings) -> None:
    await insert_in_chunks(
        tx,
        """INSERT INTO mail_index_postings (segment, term, offsets) VALUES {values}
        ON CONFLICT (segment, term)
        DO UPDATE SET offsets = mail_index_postings.offsets || excluded.offsets""",
        new_postings.iterate_rows(),
    )


async def remove_postings(tx: Transaction, ordinals: Iterable[int]) -> None:
    for segment, offset in map(_encode_ordinal, ordinals):
        updated = await tx.run_query(
            """UPDATE mail_index_postings SET offsets = replace(offsets, ?2, '')
            WHERE segment = ?1 AND offsets LIKE '%' || ?2 || '%' RETURNING term, offsets = ''""",
            segment,
            offset,
        )
        await tx.run_for_each(
            "DELETE FROM mail_index_postings WHERE segment = ? AND term = ?",
            [(segment, term) for term, is_empty in updated if is_empty],
        )
        await asyncio.sleep(0)


async def delete_last_segment(tx: Transaction) -> bool:
    """Return whether there was a segment to delete."""
    segment = await tx.fetch_value(
        "SELECT segment FROM mail_index_postings ORDER BY segment DESC LIMIT 1"
    )
    if segment is not None:
        await tx.run_query("DELETE FROM mail_index_postings WHERE segment = ?", segment)
    return segment is not None


async def find_ordinals(
    tx: Transaction, prefixes: Sequence[str], ordinals: range, limit: int
) -> list[int]:
    """Return the first `limit` of `ordinals` that have a term for each of `prefixes`."""
    if not prefixes or not ordinals:
        return list(ordinals[:limit])
    step = ordinals.step
    segments = range(ordinals[0] // SEGMENT_SIZE, ordinals[-1] // SEGMENT_SIZE + step, step)
    matches: list[int] = []
    segment_count = 1
    while segments:
        postings = await _load_postings(tx, prefixes, segments[:segment_count])
        for segment, offset_lists in postings.items():
            shortest, *others = map(_decode_offsets, sorted(offset_lists, key=len))
            base = segment * SEGMENT_SIZE - _FIRST_OFFSET_CODE_POINT
            found = [base + code_point for code_point in set(shortest).intersection(*others)]
            matches += sorted(filter(ordinals.__contains__, found), reverse=step < 0)
            if len(matches) >= limit:
                return matches[:limit]
        segments, segment_count = segments[segment_count:], segment_count * SEGMENT_GROWTH_FACTOR
    return matches


async def _load_postings(
    tx: Transaction, prefixes: Sequence[str], segments: range
) -> dict[int, list[str]]:
    """Return the offsets of each prefix, for those of `segments` that have all `prefixes`."""
    postings: dict[int, list[str]] = {segment: [] for segment in segments}
    for prefix in prefixes:
        offsets_by_segment = dict(
            await tx.run_query(
                """SELECT segment, string_agg(offsets, '') FROM mail_index_postings
                WHERE segment IN ? AND term >= ? AND term < ? GROUP BY segment""",
                list(postings),
                prefix,
                prefix + _LAST_CHARACTER,
            )
        )
        postings = {
            segment: [*offset_lists, offsets_by_segment[segment]]
            for segment, offset_lists in postings.items()
            if segment in offsets_by_segment
        }
        if not postings:
            break
    return postings
