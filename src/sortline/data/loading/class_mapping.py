"""Merging the class name variants of all batches and annotators into one class list."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from natsort import natsorted

from sortline.structures.class_names import normalize_name
from sortline.structures.issues import ValidationIssue


@dataclass
class ClassMapping:
    names: list[str]
    ids_by_name: dict[str, int]  # by name as written in the label files; an ignored class has no entry
    issues: list[ValidationIssue]
    ignored_names: set[str]  # as returned by `normalize_name`

    def is_ignored(self, variant: str) -> bool:
        return normalize_name(variant) in self.ignored_names


def build_class_mapping(
    object_counts: Counter[str], listed_names: Iterable[str], rename: Mapping[str, str], ignore: Sequence[str]
) -> ClassMapping:
    """Merge the names that are equal after `normalize_name`, and apply `rename` and `ignore`.

    Args:
        object_counts: Number of objects by class name as written. A class with no objects is dropped.
        listed_names: The names that the files list, which determine the class order.
        rename: New class name by old name.
        ignore: Classes whose objects are background.
    """
    renamed = {normalize_name(old): new for old, new in rename.items()}
    ignored = {normalize_name(name) for name in ignore}
    ignored |= {old for old, new in renamed.items() if normalize_name(new) in ignored}
    variants_by_key: dict[str, list[str]] = defaultdict(list)
    issues = []
    for variant in dict.fromkeys([*listed_names, *natsorted(object_counts)]):
        key = normalize_name(renamed.get(normalize_name(variant), variant))
        if normalize_name(variant) in ignored:
            if object_counts[variant]:
                message = (
                    f"{object_counts[variant]} objects of '{variant}' count as background (ingest.ignore)."
                )
                issues.append(ValidationIssue("note", "ignored class", "", message))
        else:
            variants_by_key[key] += [variant] if object_counts[variant] else []
    mapping = ClassMapping([], {}, issues, ignored)
    for group in filter(None, variants_by_key.values()):
        most_common = max(
            group,
            key=lambda variant: (object_counts[variant], variant.isascii(), sum(map(str.islower, variant))),
        )
        selected = next(
            (renamed[normalize_name(variant)] for variant in group if normalize_name(variant) in renamed),
            most_common,
        )
        name = " ".join(selected.split())
        if len({variant for variant in group if normalize_name(variant) not in renamed}) > 1:
            message = f"{', '.join(map(repr, group))} are one class, '{name}'."
            issues.append(ValidationIssue("mended", "class spellings", "", message))
        mapping.ids_by_name |= dict.fromkeys(group, len(mapping.names))
        mapping.names.append(name)
    return mapping
