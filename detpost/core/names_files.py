"""The forms in which people save class names. Each reader returns a list of names, or names by class id."""

import json
import logging
import math
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any, TypeAlias

from detpost.errors import FormatError

Names: TypeAlias = list[str] | dict[int, str]

MAX_YAML_DEPTH = 20
_KEYS = ("names", "id2label", "categories", "label2id", "class_names", "classes", "labels")
_NUMBERED = re.compile(r"([0-9]{1,9})(\s*:\s+|:(?=\D)|\s+)(\S.*)")
_FORMS = f"a list of names, class ids with a name each, or one of these under {', '.join(_KEYS)}"


def from_lines(text: str, path: Path) -> Names:
    """One name a line; an empty line between names is a class without a name."""
    lines = [line.strip() for line in text.split("\n")]
    filled = [(number, line) for number, line in enumerate(lines, 1) if line]
    if not filled:
        raise FormatError(f"{path} holds no names; write one a line")
    numbered = [(number, match) for number, line in filled if (match := _NUMBERED.fullmatch(line))]
    ids = [int(match[1]) for _, match in numbered]
    # "30 km/h" and "1 euro" are names, so a bare number is an id only in a list that counts from 0 or 1.
    counts = ids[:1] == [0] or (len(ids) > 1 and ids == list(range(1, len(ids) + 1)))
    colons = all(":" in match[2] for _, match in numbered)
    if len(numbered) == len(filled) and (counts or colons):
        return _by_id((f"{path}, line {number}", match[1], match[3]) for number, match in numbered)
    if ids[:2] == [0, 1] and 2 * len(numbered) > len(filled):
        number, line = next(one for one in filled if not _NUMBERED.fullmatch(one[1]))
        raise FormatError(f"{path}, line {number}: {line[:40]!r} is not an id and a name, as the other lines are")
    names = lines[filled[0][0] - 1 : filled[-1][0]]
    if "" in names:
        gap = filled[0][0] + names.index("")
        logging.getLogger("detpost").warning("%s, line %d: an empty line counts as a class without a name", path, gap)
    return names


def from_json(text: str, path: Path) -> Names:
    def unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        table: dict[str, Any] = {}
        for key, value in pairs:
            if table.setdefault(key, value) != value:
                raise FormatError(f"{path}: the key {key[:40]!r} is given twice")
        return table

    try:
        document = json.loads(text, object_pairs_hook=unique, parse_float=str)
    except json.JSONDecodeError as error:
        raise FormatError(f"{path}, line {error.lineno}: this is not valid JSON ({error.msg})") from error
    except (RecursionError, ValueError) as error:
        raise FormatError(f"{path}: the JSON is nested too deeply, or holds too long a number") from error
    return _from_document(document, str(path))


def check_yaml(text: str, path: Path, most_values: float = math.inf) -> None:
    """Refuse deep nesting before anything is built. An alias counts as all its values. May raise YAMLError."""
    import yaml

    values, sizes = 0, dict[str | None, int]()
    opened: list[tuple[str | None, int]] = []
    for event in yaml.parse(text, getattr(yaml, "CBaseLoader", yaml.BaseLoader)):
        if isinstance(event, yaml.CollectionStartEvent):
            opened.append((event.anchor, values))
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, before = opened.pop()
            sizes[anchor] = min(values - before, 2**62)
        values += sizes.get(event.anchor, 1) if isinstance(event, yaml.AliasEvent) else 1
        if len(opened) > MAX_YAML_DEPTH or values > most_values:
            place = f"{path}, line {event.start_mark.line + 1 if event.start_mark else 1}"
            if values > most_values:
                raise FormatError(f"{place}: this holds more than {most_values:,} values, aliases included")
            raise FormatError(f"{place}: this is nested more than {MAX_YAML_DEPTH} levels deep")


def from_yaml(text: str, path: Path) -> Names:
    import yaml

    # The base loader keeps `no` and `007` as text. Aliases are shared, never copied, so they cannot multiply.
    loader = getattr(yaml, "CBaseLoader", yaml.BaseLoader)
    try:
        check_yaml(text, path)
        root = yaml.compose(text, loader)
        document = None if root is None else yaml.constructor.BaseConstructor().construct_document(root)
    except yaml.YAMLError as error:
        mark, problem = getattr(error, "problem_mark", None), getattr(error, "problem", "a control character")
        place = f"{path}, line {mark.line + 1}" if mark else path
        raise FormatError(f"{place}: this is not valid YAML ({problem})") from error

    entries = root.value if isinstance(root, yaml.MappingNode) else []
    inner = [(key, node) for key, node in entries if key.value in _KEYS]
    for pairs in (entries, *(node.value for _, node in inner if isinstance(node, yaml.MappingNode))):
        seen = set()
        for key, _ in pairs:  # YAML readers let the last one win, which would lose a class
            if key.value in seen:
                raise FormatError(f"{path}, line {key.start_mark.line + 1}: {key.value[:40]!r} is given twice")
            seen.add(key.value)
    return _from_document(document, f"{path}, line {inner[0][0].start_mark.line + 1}" if inner else str(path))


def _from_document(document: Any, place: str) -> Names:
    table = document if isinstance(document, dict) else {}
    key = next((key for key in _KEYS if isinstance(table.get(key), list | dict)), None)
    names = _from_collection(document if key is None else table[key], place)
    if key and "nc" in table:
        if not _is_id(table["nc"]):
            raise FormatError(f"{place}: nc must be the number of classes")
        if int(table["nc"]) != len(names):
            raise FormatError(f"{place}: there are {len(names)} names, but nc is {table['nc']}; correct one of them")
    return names


def _from_collection(value: Any, place: str) -> Names:
    if isinstance(value, list):
        if all(map(_is_name, value)):
            return list(map(str, value))
        if all(isinstance(one, dict) and _is_id(one.get("id")) and _is_name(one.get("name")) for one in value):
            return _by_id((place, one["id"], one["name"]) for one in value)
    elif isinstance(value, dict) and all(map(_is_name, value.values())):
        # In {"7": 0}, the quoted digits are the name.
        if all(map(_is_id, value)) and not all(isinstance(one, int) for one in value.values()):
            return _by_id((place, class_id, name) for class_id, name in value.items())
        if all(map(_is_id, value.values())) and "nc" not in value:
            return _by_id((place, class_id, name) for name, class_id in value.items())
    raise FormatError(f"{place}: expected {_FORMS}")


def _by_id(entries: Iterable[tuple[str, str | int, str | int]]) -> dict[int, str]:
    names: dict[int, str] = {}
    for place, class_id, name in entries:
        if int(class_id) in names:
            raise FormatError(f"{place}: class {class_id} is named twice")
        names[int(class_id)] = str(name)
    return names


def _is_name(value: Any) -> bool:
    return isinstance(value, str | int) and not isinstance(value, bool)


def _is_id(value: Any) -> bool:
    return _is_name(value) and re.fullmatch(r"[0-9]{1,9}", str(value).strip()) is not None
