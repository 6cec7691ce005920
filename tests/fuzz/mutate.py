"""Damage a valid file: its bytes, its words, or one value of its JSON."""

import json
import re

NUMBERS = [0, -1, 1, 2, 0.5, -0.5, 1e-300, 99999, 2**31 - 1, 2**31, 10**9 - 1, 10**15, -(10**15), 2**64, 1e308, 10**400]
TEXTS = ["", " ", ".", "..", "/", "a/", "7", "\0", "a\nb", "\ud800", "\udcff", "²", "x" * 300, "dog", "a.mp4#1", "<&%{"]
VALUES = [*NUMBERS, *TEXTS, None, True, False, float("nan"), float("inf"), [], {}, [[]], [None], ["a"], {"a": []}]
WORDS = [*map(str, NUMBERS), *TEXTS, "nan", "inf", "-inf", "9" * 5000, "[]", "{}", "true", '""', "*a", "&a", "!!bool x"]
_WORD = re.compile(r'-?[0-9.]+|"[^"\n]*"|[A-Za-z_]+|\[[^\[\]\n]*\]')


def mutated(rng, text):
    for _ in range(rng.choice([1, 1, 2, 3])):
        text = rng.choice([_value, _value, _value, _word, _word, _word, _lines, _span])(rng, text)
    content = text.encode("utf-16" if rng.random() < 0.02 else "utf-8", "backslashreplace")
    if content and rng.random() < 0.05:
        at = rng.randrange(len(content))
        content = content[:at] + rng.randbytes(1) + content[at + 1 :]
    return content


def slots(value):
    """Yield every container of a JSON document with each of its keys."""
    for key in list(value) if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        yield value, key
        yield from slots(value[key])


def _value(rng, text):
    for parts in ([text], text.splitlines()):
        try:
            documents = [json.loads(part) for part in parts]
            holder, key = rng.choice(list(slots(documents)))
        except (ValueError, IndexError):
            continue
        if rng.random() < 0.15:
            del holder[key]
        else:
            alike = {int: NUMBERS, float: NUMBERS, str: TEXTS}.get(type(holder[key]), VALUES)
            holder[key] = rng.choice(rng.choice([alike, VALUES]))
        return "".join(json.dumps(one) + "\n" for one in documents)
    return _word(rng, text)


def _word(rng, text):
    if not (words := list(_WORD.finditer(text))):
        return text
    word = rng.choice(words)
    new = str(rng.choice(rng.choice([WORDS, NUMBERS, [one[0] for one in words]])))
    return text[: word.start()] + (f'"{new}"' if word[0][0] == '"' else new) + text[word.end() :]


def _lines(rng, text):
    lines = text.split("\n")
    at = rng.randrange(len(lines))
    lines[at : at + rng.randrange(3)] = rng.choices(lines, k=rng.randrange(3))
    return "\n".join(lines)


def _span(rng, text):
    start = rng.randrange(len(text) + 1)
    end = start + rng.choice([1, 5, 30, len(text)])
    return text[:start] + text[start:end] * rng.choice([0, 0, 2, 20]) + text[end:]
