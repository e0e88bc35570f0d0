"""Finds the synchronisation in the kernels' source, and puts a switch on each piece of it.

| Site | Fault |
|---|---|
| A call that is named for a wait, arrival, barrier or fence | dropped; its value, if any, is true |
| A wait for wgmmas | also made lax: it leaves one more group in flight |
| An acquire or a release | relaxed |
| The system scope | narrowed to the GPU's |
"""

import collections
import re

SYNCHRONISES = {
    *("wait", "pause", "commit", "arrive", "arrivals"),
    *("sync", "barrier", "meet", "met", "together", "fence"),
}
ORDERS = ("acquire", "release")
CALL = re.compile(r"(?:\w+(?:::|\.|->))*(?P<name>\w+)(?P<template><[\w:, ]*>)?\(")
ENDS_IN_A_TYPE = re.compile(r"\w(?<!\breturn)(?<!\belse)\s+$")


def is_swept(instruction):
    """Whether the calls of this function of the hardware layer get faults."""
    return not {*SYNCHRONISES, *ORDERS}.isdisjoint(instruction.split("_"))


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


def code_of(text):
    """With blanks in place of comments, directives and strings."""
    return re.sub(r'//.*|^ *#.*|"(?:\\.|[^"\\\n])*"', lambda m: " " * len(m[0]), text, flags=re.M)


def plant_in(text, new_fault):
    edits = [edit for call in CALL.finditer(code_of(text)) for edit in edits_of(call, new_fault)]
    for start, end, replacement in sorted(edits, reverse=True):
        text = text[:start] + replacement + text[end:]
    return text


def edits_of(call, new_fault):
    """`(start, end, replacement)` for each change that a call needs. planted.h has the callees."""
    start, end, before = call.start(), end_of_arguments(call), call.string[: call.start()]
    words, template = call["name"].split("_"), call["template"] or ""

    def fault(kind):
        statement = " ".join(call.string[start:end].split()).replace("( ", "(")
        return new_fault(f"{function_at(before)}: {statement} {kind}")

    if call[0].startswith("hw::") and (orders := [order for order in ORDERS if order in words]):
        faults = [f".{order} = {fault(f'with no {order}')}" for order in orders]
        faults += [f".scope = {fault('narrowed')}"] if "kSystem" in template else []
        return [
            (start, call.end(), f"weakened::{call['name']}{template}({{{', '.join(faults)}}}, ")
        ]
    if SYNCHRONISES.isdisjoint(words) or ENDS_IN_A_TYPE.search(before):
        return []
    opening, callee = f"weakened::unless({fault('dropped')}, [&] {{ return ", call[0]
    if call["name"] == "wgmma_wait":
        callee = f"weakened::wgmma_wait{template}({fault('made lax')}"
    return [(start, call.end(), opening + callee), (end, end, "; })")]


def end_of_arguments(call):
    depth, end = 1, call.end()
    while depth:
        depth += {"(": 1, ")": -1}.get(call.string[end], 0)
        end += 1
    return end


def function_at(before):
    """The name of the function that the code `before` ends in, with its namespace and class."""
    namespaces = re.findall(r"^namespace megamoe(?:::(\w+))?", before, re.M)
    classes = re.findall(r"^(?:(?:class|struct) (\w+)|\};)", before, re.M)
    functions = re.findall(r"\bDEVICE [^(]*?(\w+)\(", before)
    return "::".join(found[-1] for found in (namespaces, classes, functions) if found and found[-1])
