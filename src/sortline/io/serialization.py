"""Conversion between dataclass records and the keys or columns under which they are stored.

A field is stored under its own name, unless the class maps it to another in a `STORED_NAMES` class variable. Stored
names are part of a file format, so they stay when a field is renamed.
"""

from collections.abc import Mapping
from dataclasses import asdict, fields, is_dataclass
from typing import Any


def get_stored_names(record_type: Any) -> dict[str, str]:
    """Return the stored name of each field of the dataclass `record_type`, by field name, in field order."""
    overrides = getattr(record_type, "STORED_NAMES", {})
    return {field.name: overrides.get(field.name, field.name) for field in fields(record_type)}


def to_stored_dict(record: Any) -> dict[str, Any]:
    """Like `dataclasses.asdict`, with stored names as the keys, also in fields that are dataclasses."""
    values = asdict(record)
    stored = {}
    for field_name, stored_name in get_stored_names(type(record)).items():
        value = getattr(record, field_name)
        stored[stored_name] = to_stored_dict(value) if is_dataclass(value) else values[field_name]
    return stored


def from_stored_dict[Record](record_type: type[Record], stored: Mapping[str, Any]) -> Record:
    """Build a `record_type` from values by stored name. The caller converts nested records."""
    field_names = {stored_name: name for name, stored_name in get_stored_names(record_type).items()}
    return record_type(**{field_names.get(key, key): value for key, value in stored.items()})
