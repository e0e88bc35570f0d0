"""Finds the synchronisation in the kernels' source, and puts a switch on each piece of it.

| Site | Fault |
|---|---|
| A call that is named for a wait, barrier or fence, and whose value is not used | dropped |
| An acquire or a release | relaxed |
| The system scope | narrowed to the GPU's |
"""

import collections
import re

SYNCHRONISES = {"sync", "wait", "meet", "met", "together", "barrier", "fence", "commit", "pause"}
CALL = re.compile(r"(?:\w+(?:::|\.|->))*(?P<name>\w+)(?P<template><[\w:, ]*>)?\(")
STATEMENT_START = re.compile(r"([;{})]|\belse)\s*$")


def plant(texts):
    """The texts with all faults planted, and the faults' names from `planted(1)` on.

    A name is the function, the call and the fault. It stays the same when code moves.
    """
    names, counts = [], collections.Counter()

    def new_fault(name):
        counts[name] += 1
        names.append(name if counts[name] == 1 else f"{name} #{counts[name]}")
        return len(names)

    return {path: plant_in(text, new_fault) for path, text in texts.items()}, names


def plant_in(text, new_fault):
    code = re.sub(r'//.*|^ *#.*|"(?:\\.|[^"\\\n])*"', lambda m: " " * len(m[0]), text, flags=re.M)
    edits = [edit for call in CALL.finditer(code) for edit in edits_of(call, new_fault)]
    for start, end, replacement in sorted(edits, reverse=True):
        code = code[:start] + replacement + code[end:]
        text = text[:start] + replacement + text[end:]
    missed = re.findall(r".*Scope::k(?:System|Gpu).*", re.sub(r"weakened::\w+<.*?>", "", code))
    assert not missed, f"a scope is named where the sweep cannot weaken it: {missed}"
    return text


def edits_of(call, new_fault):
    """`(start, end, replacement)` for each change that a call needs."""
    start, end = call.start(), end_of_arguments(call)
    words, template = set(call["name"].split("_")), call["template"] or ""

    def fault(kind):
        statement = " ".join(call.string[start:end].split()).replace("( ", "(")
        return new_fault(f"{function_at(call.string[:start])}: {statement} {kind}")

    if call[0].startswith("hw::") and words & {"acquire", "release"}:
        faults = f"{fault('relaxed')}, {fault('narrowed') if 'kSystem' in template else 0}"
        return [(start, call.end(), f"weakened::{call['name']}{template}({{{faults}}}, ")]
    if words & SYNCHRONISES and value_is_unused(call, end):
        return [(start, start, f"(planted({fault('dropped')}) ? void() : void("), (end, end, "))")]
    return []


def end_of_arguments(call):
    depth, end = 1, call.end()
    while depth:
        depth += {"(": 1, ")": -1}.get(call.string[end], 0)
        end += 1
    return end


def value_is_unused(call, end):
    """The hardware layer's waits, barriers and fences have no value."""
    before, after = call.string[: call.start()], call.string[end:]
    return call[0].startswith("hw::") or (after[0] == ";" and STATEMENT_START.search(before))


def function_at(before):
    """The name of the function that the code `before` ends in, with its namespace and class."""
    namespaces = re.findall(r"^namespace megamoe(?:::(\w+))?", before, re.M)
    classes = re.findall(r"^(?:(?:class|struct) (\w+)|\};)", before, re.M)
    functions = re.findall(r"\bDEVICE [^(]*?(\w+)\(", before)
    return "::".join(found[-1] for found in (namespaces, classes, functions) if found and found[-1])
