"""Normalize class names, and resolve user-supplied names to class IDs."""

import unicodedata
from collections.abc import Iterable, Sequence

from sortline.errors import SortlineError, format_choice_hint


def normalize_name(text: str) -> str:
    """Return a comparison key that ignores case, whitespace runs and Unicode form (NFKC)."""
    return " ".join(unicodedata.normalize("NFKC", text).casefold().split())


def resolve_class_ids(requested_names: Iterable[str], classes: Sequence[str], setting: str) -> list[int]:
    """Return the class ID of each name, ignoring case and spacing.

    Args:
        requested_names: Names as the user typed them.
        classes: Names by class ID.
        setting: The parameter or flag that the error for an unknown name cites.
    """
    ids_by_name = {normalize_name(name): index for index, name in enumerate(classes)}
    names = list(requested_names)
    for name in names:
        if normalize_name(name) not in ids_by_name:
            raise SortlineError(
                f"{setting} names '{name}', which is not a class. {format_choice_hint(name, classes)}"
            )
    return [ids_by_name[normalize_name(name)] for name in names]
