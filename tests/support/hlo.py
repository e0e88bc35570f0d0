"""Reads a compiled program's scheduled HLO: what runs, how often, and what is in flight."""

import dataclasses
import math
import re

_INSTRUCTION = re.compile(r"\s+(?:ROOT )?%(\S+) = (.*?) ([a-z][a-z0-9-]*)\((.*)")
_CALLED = re.compile(
    r"(?:calls|to_apply|body|condition|\w+_computations?)=\{?((?:%[\w.-]+(?:, )?)+)"
)
_COLLECTIVES = ("all-", "collective-", "reduce-scatter", "ragged-all-to-all", "send", "recv")
# What a rank receives, over the size of the result.
_SHARE = {
    "all-gather": lambda ranks: 1 - 1 / ranks,
    "all-to-all": lambda ranks: 1 - 1 / ranks,
    "all-reduce": lambda ranks: 2 - 2 / ranks,
    "reduce-scatter": lambda ranks: ranks - 1,
}
# These name buffers that other instructions write.
_VIEWS = ("parameter", "tuple", "get-tuple-element", "bitcast", "while", "call", "conditional")


@dataclasses.dataclass(frozen=True)
class Array:
    dtype: str
    shape: tuple[int, ...]

    @property
    def size(self):
        return math.prod(self.shape)

    @property
    def nbytes(self):
        return (
            self.size * (8 if self.dtype == "pred" else int(re.search(r"\d+", self.dtype)[0])) // 8
        )


@dataclasses.dataclass(frozen=True)
class Instruction:
    name: str
    results: tuple[Array, ...]
    opcode: str
    rest: str = dataclasses.field(repr=False)

    @property
    def called(self):
        return [
            name
            for names in _CALLED.findall(self.rest)
            for name in re.findall(r"%([\w.-]+)", names)
        ]

    @property
    def is_our_kernel(self):
        return self.opcode == "custom-call" and 'custom_call_target="jax_megamoe_' in self.rest

    @property
    def trip_count(self):
        known = re.search(r'"known_trip_count":\{"n":"(\d+)"', self.rest)
        return known and int(known[1])


@dataclasses.dataclass(frozen=True)
class Step:
    """An instruction where it runs: how many times, inside which others, and beside which."""

    instruction: Instruction
    times: int
    inside: tuple[Instruction, ...]
    in_flight: tuple[str, ...]

    @property
    def is_fused(self):
        return any(
            outer.opcode not in (*_VIEWS, "async-start", "call-start") for outer in self.inside
        )


class Program:
    def __init__(self, compiled):
        self.temporary_bytes = compiled.memory_analysis().temp_size_in_bytes
        self.argument_bytes = compiled.memory_analysis().argument_size_in_bytes
        self._computations, entry = _parse(compiled.as_text())
        self.steps = list(self._walk(entry, 1, (), ()))

    def _walk(self, computation, times, inside, in_flight):
        for instruction in self._computations[computation]:
            if instruction.opcode.endswith("-done"):
                in_flight = tuple(name for name in in_flight if f"%{name})" not in instruction.rest)
                continue
            yield Step(instruction, times, inside, in_flight)
            for called in instruction.called:
                repeats = instruction.trip_count or 1
                yield from self._walk(called, times * repeats, (*inside, instruction), in_flight)
            if instruction.opcode.endswith("-start") and self._communicates(instruction):
                in_flight = (*in_flight, instruction.name)

    def _communicates(self, instruction):
        """A permutation that leaves everything in place is a local copy."""
        if instruction.opcode.startswith("collective-permute"):
            pairs = re.search(r"source_target_pairs=\{(.*?\})\}", instruction.rest)
            return bool(pairs) and any(a != b for a, b in re.findall(r"(\d+),(\d+)", pairs[1]))
        if instruction.opcode == "async-start":
            return any(map(self._communicates, self._computations[instruction.called[0]]))
        return instruction.opcode.startswith(_COLLECTIVES)

    @property
    def kernels(self):
        return [step for step in self.steps if step.instruction.is_our_kernel]

    @property
    def xlas_products(self):
        """The matrix products that XLA runs itself, or leaves to a library."""
        instructions = [step.instruction for step in self.steps]
        is_product = re.compile(r'custom_call_target="__cu(blas|dnn)').search
        return [
            i.name for i in instructions if i.opcode in ("dot", "ragged-dot") or is_product(i.rest)
        ]

    @property
    def kernel_calls(self):
        return sum(step.times for step in self.kernels)

    @property
    def kernels_that_update_in_place(self):
        """Those in a fusion that gives them a slice of a larger array to write."""
        fusions = [i for step in self.kernels for i in step.inside if i.opcode == "fusion"]
        return [
            fusion.name
            for fusion in fusions
            if any(i.opcode == "dynamic-update-slice" for i in self._computations[fusion.called[0]])
        ]

    @property
    def kernel_bytes(self):
        """The most that one kernel asks for: its result and its scratch."""
        return max(sum(a.nbytes for a in step.instruction.results) for step in self.kernels)

    @property
    def collectives(self):
        """Their kinds, in order."""
        moving = [step.instruction for step in self.steps if self._communicates(step.instruction)]
        return [i.opcode.removesuffix("-start") for i in moving if i.opcode != "async-start"]

    def bytes_received(self, ranks):
        """By one rank, in collectives over that many, where no loop of unknown length is entered.

        A sum is taken to go round a ring, which moves the fewest bytes.
        """
        total = 0
        for step in self.steps:
            kind, arrays = step.instruction.opcode.removesuffix("-start"), step.instruction.results
            if kind in _SHARE and all(i.opcode != "while" or i.trip_count for i in step.inside):
                is_pair = step.instruction.opcode.endswith("-start") and kind != "all-reduce"
                results = arrays[len(arrays) // 2 :] if is_pair else arrays
                total += step.times * _SHARE[kind](ranks) * sum(array.nbytes for array in results)
        return total

    @property
    def host_waits(self):
        """Where the host must read a condition from the device before it can go on."""
        instructions = [step.instruction for step in self.steps]
        loops = [i.name for i in instructions if i.opcode == "while" and i.trip_count is None]
        return loops + [i.name for i in instructions if i.opcode == "conditional"]

    def arrays_written(self, at_least):
        """The arrays of `at_least` elements that XLA's own instructions put in memory."""
        return [
            array
            for step in self.steps
            if not step.is_fused and not self._writes_nothing_of_its_own(step.instruction)
            for array in step.instruction.results
            if array.size >= at_least
        ]

    def _writes_nothing_of_its_own(self, instruction):
        wrapped = (inner for name in instruction.called for inner in self._computations[name])
        is_view = instruction.opcode in _VIEWS or instruction.opcode.endswith("-start")
        return is_view or any(i.is_our_kernel for i in (instruction, *wrapped))

    def roundings(self, dtype):
        """How many instructions round a wider value to `dtype`, by its name in HLO."""
        instructions = [step.instruction for step in self.steps]
        return sum(i.opcode == "convert" and i.results[0].dtype == dtype for i in instructions)


def _parse(text):
    computations, entry = {}, None
    for line in text.splitlines():
        if header := re.match(r"(ENTRY )?%(\S+) .*\{$", line):
            instructions = computations[header[2]] = []
            entry = header[2] if header[1] else entry
        elif found := _INSTRUCTION.match(line):
            name, results, opcode, rest = found.groups()
            instructions.append(Instruction(name, _arrays(results), opcode, rest))
    return computations, entry


def _arrays(text):
    found = re.findall(r"(\w+)\[([\d,]*)\]", text)
    return tuple(Array(dtype, tuple(map(int, re.findall(r"\d+", shape)))) for dtype, shape in found)
