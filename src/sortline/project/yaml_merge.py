"""A three-way merge of YAML files, key by key, that preserves the user's formatting and comments.

`base` is the old template, `local` the user's file and `new` the current template. A line-based merge would
conflict wherever a setting is added next to one that the user changed.
"""

import io
import re
import textwrap
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from ruamel.yaml import YAML
from ruamel.yaml.nodes import MappingNode
from ruamel.yaml.tokens import ScalarToken

MergePreference = Literal["mine", "new"]


@dataclass(frozen=True)
class YamlEntry:
    """A key of a block mapping and its source text, stored without the key's indentation."""

    value: Any
    leading_comments: str = ""  # the comments and blank lines before the key
    key_line: str = ""  # the key's line, up to its comment
    comment: str = ""
    body: str = ""  # the lines below the key
    children: dict[str, YamlEntry] | None = None  # if the body is a block mapping
    indent: int = 0  # of the children
    line_number: int = 0

    @property
    def text(self) -> str:
        return f"{self.key_line}{self.comment}\n{self.body}"


@dataclass
class YamlMerger:
    """`prefer` resolves conflicts. If `is_settings_file`, a user's value overrides a new default."""

    filename: str
    is_settings_file: bool = False
    prefer: MergePreference | None = None
    conflicts: list[str] = field(default_factory=list)
    changes: list[str] = field(default_factory=list)  # values that were replaced or removed

    def merge_documents(self, base: str, local: str, new: str) -> str:
        (base_entries, base_tail), (local_entries, local_tail), (new_entries, new_tail) = map(
            _parse_entries, (base, local, new)
        )
        return _render_entries(
            self._merge_mapping(base_entries, local_entries, new_entries, "")
        ) + _merge_value(base_tail, local_tail, new_tail)

    def _merge_mapping(
        self, base: dict[str, YamlEntry], local: dict[str, YamlEntry], new: dict[str, YamlEntry], path: str
    ) -> dict[str, YamlEntry]:
        entries = {
            key: self._merge_entry(base.get(key), local.get(key), new.get(key), f"{path}{key}")
            for key in _merge_key_order(list(base), list(local), list(new))
        }
        return {key: entry for key, entry in entries.items() if entry}

    def _merge_entry(
        self, base: YamlEntry | None, local: YamlEntry | None, new: YamlEntry | None, path: str
    ) -> YamlEntry | None:
        if local and new:
            return self._merge_common_entry(base or YamlEntry(None), local, new, path)
        if not base:
            return local or new
        if local and local.value != base.value:
            return self._resolve_conflict(local, new, path, "you changed it, and this release has removed it")
        if new and new.value != base.value and not self.is_settings_file:
            return self._resolve_conflict(local, new, path, "you removed it, and this release has changed it")
        if local:
            self.changes.append(f"{path} is removed")
        return None

    def _merge_common_entry(
        self, base: YamlEntry, local: YamlEntry, new: YamlEntry, path: str
    ) -> YamlEntry | None:
        if local.children and new.children:
            children = self._merge_mapping(base.children or {}, local.children, new.children, f"{path}.")
            merged = replace(local, body=textwrap.indent(_render_entries(children), " " * local.indent))
        elif new.value == local.value or (base.line_number and new.value == base.value):
            merged = local
        elif (
            base.line_number
            and local.value == base.value
            and (local.body == base.body or "#" not in local.body)
        ):
            self.changes.append(f"{path} is now {new.key_line.partition(':')[2].strip() or 'changed'}")
            merged = new
        elif self.is_settings_file and not new.children:
            merged = local
        elif isinstance(local.value, list) and isinstance(new.value, list):
            merged = _merge_list(base, local, new)
        else:
            return self._resolve_conflict(
                local, new, path, f"this release has `{' '.join(new.text.split())}`"
            )
        # `init --set` and DVC realign a comment when they write a value, which does not count as an edit.
        comment = (
            new.comment if local.comment.strip() == base.comment.strip() != new.comment.strip() else None
        )
        return replace(
            merged,
            leading_comments=_merge_comments(
                base.leading_comments, local.leading_comments, new.leading_comments
            ),
            comment=local.comment if comment is None else comment,
        )

    def _resolve_conflict(
        self, local: YamlEntry | None, new: YamlEntry | None, path: str, reason: str
    ) -> YamlEntry | None:
        if not self.prefer:
            location = f"{self.filename}, line {local.line_number}" if local else self.filename
            self.conflicts.append(f"{location}: {path}: {reason}.")
        return new if self.prefer == "new" else local


def _merge_value[T](base: T, local: T, new: T) -> T:
    return new if local == base else local


def _merge_comments(base: str, local: str, new: str) -> str:
    if base in (local, new) or local == new:
        return _merge_value(base, local, new)
    template_lines = {*base.splitlines(), *new.splitlines()}
    return new + "".join(f"{line}\n" for line in local.splitlines() if line not in template_lines)


def _merge_key_order(base: list[str], local: list[str], new: list[str]) -> list[str]:
    """Return the keys in `new`'s order, or `local`'s if it was reordered. Others follow their predecessor."""
    is_reordered = [key for key in local if key in base] != [key for key in base if key in local]
    order, other_keys = (list(local), new) if is_reordered else (list(new), local)
    position = 0
    for key in other_keys:
        if key not in order:
            order.insert(position, key)
        position = order.index(key) + 1
    return order


def _merge_list(base: YamlEntry, local: YamlEntry, new: YamlEntry) -> YamlEntry:
    """Apply the list items added and removed between `base` and `new` to `local`."""
    yaml = YAML()
    yaml.width, yaml.preserve_quotes = 4096, True
    yaml.indent(mapping=2, sequence=4, offset=2)
    document = yaml.load(f"{local.key_line}\n{local.body}")
    (items,), (new_items,) = document.values(), yaml.load(new.text).values()
    base_items = base.value if isinstance(base.value, list) else []
    for index in reversed(range(len(items))):
        if items[index] in base_items and items[index] not in new.value:
            del items[index]
    items.extend([item for item in new_items if item not in base_items and item not in items])
    buffer = io.StringIO()
    yaml.dump(document, buffer)
    key_line, _, body = buffer.getvalue().partition("\n")
    return replace(local, key_line=key_line, body=body)


def _render_entries(entries: dict[str, YamlEntry]) -> str:
    return "".join(entry.leading_comments + entry.text for entry in entries.values())


def _parse_entries(text: str) -> tuple[dict[str, YamlEntry], str]:
    """Return the top-level entries of `text` and the trailing comments."""
    lines = text.removesuffix("\n").split("\n")
    # A comment can start only after a line's last scalar: a quoted value may hold a `#`.
    scalar_ends: dict[int, int] = {}
    for token in YAML().scan(text):
        if isinstance(token, ScalarToken):
            inner_lines = range(token.start_mark.line, token.end_mark.line)
            scalar_ends |= {line_index: len(lines[line_index]) for line_index in inner_lines}
            if token.end_mark.column:
                scalar_ends[token.end_mark.line] = token.end_mark.column

    def extract_text(start: int, end: int, column: int) -> str:
        return "".join(re.sub(f"^ {{0,{column}}}", "", line) + "\n" for line in lines[start:end])

    def find_content_end(end: int) -> int:
        while end and end - 1 not in scalar_ends and lines[end - 1].strip()[:1] in ("", "#"):
            end -= 1
        return end

    def parse_mapping(node: Any, values: Any, start: int, end: int) -> dict[str, YamlEntry] | None:
        if not isinstance(node, MappingNode) or node.flow_style or len(node.value) != len(values):
            return None
        entries = {}
        next_lines = [key.start_mark.line for key, _ in node.value[1:]] + [end]
        for (key, child), value, next_line in zip(node.value, values.values(), next_lines, strict=True):
            line_index, column, stop = key.start_mark.line, key.start_mark.column, find_content_end(next_line)
            comment = re.compile(r"\s+#.*|\s*$").search(lines[line_index], scalar_ends.get(line_index, 0))
            comment_start = comment.start() if comment else len(lines[line_index])
            is_below = child.start_mark.line > line_index  # false for an alias of a mapping defined elsewhere
            children = parse_mapping(child, value, line_index + 1, stop) if is_below else None
            entries[key.value] = YamlEntry(
                value,
                leading_comments=extract_text(start, line_index, column),
                key_line=lines[line_index][column:comment_start],
                comment=lines[line_index][comment_start:],
                body=extract_text(line_index + 1, stop, column),
                children=children,
                indent=child.value[0][0].start_mark.column - column if children else 0,
                line_number=line_index + 1,
            )
            start = stop
        return entries

    end = find_content_end(len(lines))
    top_entries = parse_mapping(YAML().compose(text), YAML(typ="safe").load(text), 0, end)
    if top_entries is None and end:
        raise ValueError("the top level must be a mapping of `key: value` lines")
    return top_entries or {}, extract_text(end, len(lines), 0)
