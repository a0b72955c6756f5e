"""Decides which spellings are the same code, and explains near misses. No hint quotes a code."""

import re
from collections.abc import Collection, Sequence

# The vocabularies whose codes have a dot that sources often omit, and in which case has no meaning.
DOTTED_VOCABULARY_PREFIXES = ("icd", "opcs", "cim10", "kcd7")
HYPHENATED_NDC = re.compile(r"([0-9]{4,5})-([0-9]{3,4})(?:-([0-9]{1,2}))?")
NDC_PART_LENGTHS = (5, 4, 2)
# A double holds 15 digits exactly. A longer code may have been rounded to another one.
INTEGER_AS_FLOAT = re.compile(r"(0|[1-9][0-9]{0,14})\.0")
# Among such codes, `250.0` and `250` are different. Arrow also evaluates this pattern.
DECIMAL_CODE = re.compile(r"^[0-9]+\.[0-9]+$")
SCIENTIFIC_NOTATION = re.compile(r"[0-9](?:[.,][0-9]+)?[Ee]\+[0-9]+")


def match_code(
    code: str,
    candidates: Collection[str],
    vocabulary_ids: Sequence[str],
    has_decimal_codes: bool,
    ignore_case: bool = False,
) -> list[str]:
    """Return the `candidates` that `code` may mean. With more than one, `code` is ambiguous.

    Args:
        vocabulary_ids: The vocabularies whose normalizations apply.
        has_decimal_codes: Whether any code of the candidates' vocabulary or concept map matches `DECIMAL_CODE`.
    """
    if code in candidates:
        return [code]
    names = [vocabulary_id.casefold() for vocabulary_id in vocabulary_ids]
    dotted_names = [name for name in names if name.startswith(DOTTED_VOCABULARY_PREFIXES)]
    matches = [
        candidate
        for candidate in candidates
        if (ignore_case and code.lower() == candidate.lower())
        or any(_is_same_dotted_code(code, candidate, name) for name in dotted_names)
        or ("ndc" in names and _pad_ndc(code) == _pad_ndc(candidate))
    ]
    if matches or dotted_names or has_decimal_codes or not (number := INTEGER_AS_FLOAT.fullmatch(code)):
        return matches
    # Nine digits could be a product's NDC, or a package's NDC that has lost two zeros.
    if number[1] not in candidates or ("ndc" in names and len(number[1]) != sum(NDC_PART_LENGTHS)):
        return []
    return [candidate for candidate in candidates if candidate.lstrip("0") == number[1].lstrip("0")]


def describe_near_miss(code: str, candidates: Collection[str], location: str) -> str | None:
    """Return a hint if `code` almost equals one of `candidates`, which are the codes of `location`."""
    if any(candidate.casefold() == code.casefold() for candidate in candidates):
        return f"differs only by case from a code in {location}"
    digits = number[1] if (number := INTEGER_AS_FLOAT.fullmatch(code)) else code
    if any(
        candidate != digits and candidate.lstrip("0") in (digits.lstrip("0"), code.lstrip("0"))
        for candidate in candidates
    ):
        return f"differs only by leading zeros from a code in {location}"
    if any(candidate.replace(".", "") == code.replace(".", "") for candidate in candidates):
        return f"differs only by dots from a code in {location}"
    return None


def describe_malformed_code(code: str, vocabulary_ids: Sequence[str]) -> str | None:
    """Return a hint if the form of `code` explains why it matches nothing."""
    if SCIENTIFIC_NOTATION.fullmatch(code):
        return "saved as a number in scientific notation: export the column as text"
    if len(code) == 10 and code.isdecimal() and "ndc" in map(str.casefold, vocabulary_ids):
        return "an NDC of ten digits is ambiguous: export it with its hyphens, or with eleven digits"
    return None


def _is_same_dotted_code(code: str, candidate: str, vocabulary_name: str) -> bool:
    """Compare without case and dots, unless the dot of `code` is misplaced: `38.9` is 038.9 as a number, not 389."""
    code, candidate = code.upper().rstrip("."), candidate.upper().rstrip(".")
    if "." not in code:
        return code == candidate.replace(".", "")
    if "." in candidate:
        return code == candidate
    if vocabulary_name.startswith("icd9proc"):
        dot_index = 2
    else:
        dot_index = 4 if vocabulary_name.startswith("icd9") and code.startswith("E") else 3
    return code == f"{candidate[:dot_index]}.{candidate[dot_index:]}"


def _pad_ndc(code: str) -> str:
    if not (match := HYPHENATED_NDC.fullmatch(code)):
        return code
    return "".join(part.zfill(length) for part, length in zip(match.groups(), NDC_PART_LENGTHS, strict=True) if part)
