"""The index terms of a text, and the terms that a search requires.

A token is a run of letters and digits, or any other single character. A term is a token joined to
the next one, unless whitespace separates them. `parse_url` therefore has the terms `parse_`, `_url`
and `url`, and a script without spaces has a term for each pair of characters.
"""

import re
import unicodedata

from wake_daemon.core import limits

MAX_SEARCH_LENGTH = 1_000
MAX_TERM_LENGTH = 32
MAX_SEARCH_TERMS = 12  # more would narrow the candidates less than their lookups cost

# Thai, Lao, Myanmar, Khmer, kana, Han and Hangul: a word can begin at any character.
_UNSPACED_SCRIPTS = (
    "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3005-\u9fff\uac00-\ud7af\U00020000-\U0003ffff"
)
_TOKEN = rf"(?:[^\W_{_UNSPACED_SCRIPTS}]+|\S)"
_TERM = re.compile(rf"(?=({_TOKEN}{{1,2}})){_TOKEN}")
# Accents, Hebrew and Arabic vowel points, direction marks and variation selectors.
_IGNORED = re.compile("[\u0300-\u036f\u05b0-\u05bd\u064b-\u0652\u200e\u200f\ufe00-\ufe0f]")
_REPLACEMENTS = (("\0", " "), ("\u0131", "i"), ("\u2019", "'"))  # PostgreSQL cannot store NUL
_SENTENCE_PUNCTUATION = ".,;:!?'\"`()[]\u201c\u201d\u2018\u3001\u3002\u060c\u061f"


def normalize_text(text: str) -> str:
    """Remove the differences of letter case, accents and Unicode form."""
    text = _IGNORED.sub("", unicodedata.normalize("NFKD", text).casefold())
    for character, replacement in _REPLACEMENTS:
        text = text.replace(character, replacement)
    return unicodedata.normalize("NFC", text)


def extract_terms(text: str) -> set[str]:
    return {term[:MAX_TERM_LENGTH] for term in _TERM.findall(normalize_text(text))}


def parse_search(search: str) -> list[str]:
    """Return the normalized words of `search`, without the punctuation around them."""
    limits.validate_text("search", search, MAX_SEARCH_LENGTH)
    return [word.strip(_SENTENCE_PUNCTUATION) or word for word in normalize_text(search).split()]


def list_term_prefixes(words: list[str]) -> list[str]:
    """Return prefixes, longest first, that each begin a term of any text that has `words`."""
    prefixes = set()
    for word in words:
        terms = _TERM.findall(word)
        # The last token is also the end of the term before it.
        prefixes |= {term[:MAX_TERM_LENGTH] for term in terms[:-1] or terms}
    return sorted(prefixes, key=lambda prefix: (-len(prefix), prefix))[:MAX_SEARCH_TERMS]


def contains_words(text: str, words: list[str]) -> bool:
    """A text can have every term of a word and not the word, as `a_x y_b` does for `a_b`."""
    normalized = normalize_text(text) if words else ""
    return all(word in normalized for word in words)
