import pytest
from hypothesis import given
from hypothesis import strategies as st

from wake_daemon.core import search


def is_match(text, search_text):
    words, terms = search.parse_search(search_text), search.extract_terms(text)
    return search.contains_words(text, words) and all(
        any(term.startswith(prefix) for term in terms)
        for prefix in search.list_term_prefixes(words)
    )


@pytest.mark.parametrize(
    ("text", "search_text"),
    [
        ("The Linker failed", "FAILED linker"),
        ("Deployment done", "deploy"),
        ("call parse_url(x)", "parse_url"),
        ("call parse_url(x)", "parse_url()"),
        ("call parse_url(x)", "URL"),
        ("see src/app/main.py:12", "app/main.py"),
        ("pass --force", "--force"),
        ("it failed, twice", '"failed twice?"'),
        ("don\u2019t merge", "don't"),
        ("100% done", "100%"),
        ("100% done", "%"),
        ("a->b", "->"),
        ("why???", "???"),
        ("port it to C++.", "c++"),
        ("Die Straße", "STRASSE"),
        ("ÜBERGRÖSSE", "übergröße"),
        ("Ошибка сборки", "ОШИБ"),
        ("ΟΔΟΣ", "οδός"),
        ("İSTANBUL ISPARTA", "istanbul \u0131sparta"),
        ("cafe\u0301", "CAFÉ"),
        ("\uff21\uff30\uff29", "api"),
        ("数据库迁移失败了", "迁移"),
        ("数据库迁移失败了", "了"),
        ("ビルドがAPIで失敗", "api 失敗"),
        ("배포가 실패했습니다", "실패"),
        ("การทดสอบล้มเหลว", "ทดสอบ"),
        ("مَرْحَبًا بالعالم", "مرحبا"),
        ("परीक्षण विफल", "परीक्षण"),
        ("ship it👩‍💻now", "👩‍💻"),
        ("a\0b", "b"),
        ("f" * 64, "f" * 40),
    ],
)
def test_search_matches(text, search_text):
    assert is_match(text, search_text)


@pytest.mark.parametrize(
    ("text", "search_text"),
    [
        ("The linker failed", "linker passed"),
        ("redeploy", "deploy"),
        ("parse the url", "parse_url"),
        ("parse_host and base_url", "parse_url"),
        ("parseXurl", "parse_url"),
        ("1000 done", "100%"),
        ("port it to C", "c++"),
        ("anything", "*"),
        ("移迁", "迁移"),
        ("f" * 39, "f" * 40),
    ],
)
def test_search_does_not_match(text, search_text):
    assert not is_match(text, search_text)


@pytest.mark.slow
@given(st.lists(st.text(min_size=1), min_size=1))
def test_text_is_found_by_each_of_its_words(words):
    assert all(is_match(" ".join(words), word) for word in words)
