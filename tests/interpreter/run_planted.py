"""`run_planted.py LIBRARY {fault: [case]}` prints what comes of each planted fault."""

import ctypes
import json
import sys
import time

import jax
from interpreter.planting import NOT_REACHED, RIGHT, WRONG


def outcome(case):
    try:
        case()
    except AssertionError:
        return WRONG
    except (jax.errors.JaxRuntimeError, ValueError) as error:
        return str(error)
    return RIGHT


def first_to_fail(cases):
    """The name of the first case that does not come out right, if any, and the outcome."""
    for name, case in cases.items():
        if (result := outcome(case)) != RIGHT:
            return name, result
    return None, RIGHT if cases else NOT_REACHED


def main(path, names_by_fault):
    jax.config.update("jax_num_cpu_devices", 4)
    library = ctypes.CDLL(path, ctypes.RTLD_GLOBAL)
    # Only now, since the library's kernels win only if it loads ahead of the interpreter's module.
    from interpreter.cases import CASES

    switch = ctypes.c_int.in_dll(library, "planted_fault")
    reached = (ctypes.c_bool * (1 + len(names_by_fault))).in_dll(library, "planted_reached")

    # With no fault on, each case must come out right. That also shows which faults it reaches.
    reaches = {}
    for name in dict.fromkeys(name for names in names_by_fault.values() for name in names):
        ctypes.memset(reached, 0, len(reached))
        CASES[name]()
        reaches[name] = list(reached)

    outcomes, catcher = {}, None
    for number, (fault, names) in enumerate(names_by_fault.items(), 1):
        if not names:
            continue
        # Neighbours in the source tend to need the same case.
        likeliest_first = sorted(names, key=lambda name: name != catcher)
        cases = {name: CASES[name] for name in likeliest_first if reaches[name][number]}
        switch.value, start = number, time.monotonic()
        print(fault, end=": ", file=sys.stderr, flush=True)  # Names the fault, should it crash us.
        catcher, outcomes[fault] = first_to_fail(cases)
        headline = outcomes[fault].splitlines()[0]
        print(
            f"{headline} ({catcher or 'no case'}, {time.monotonic() - start:.1f} s)",
            file=sys.stderr,
        )
    print(json.dumps(outcomes))


main(sys.argv[1], json.loads(sys.argv[2]))
