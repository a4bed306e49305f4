"""The law's header and source file."""

import functools
import importlib.metadata
import math
import operator
import re
from collections.abc import Callable, Iterable, Sequence

import numpy as np

from ..compiler.targets.c import (
    INDENT,
    Array,
    Dialect,
    Function,
    Level,
    Names,
    Node,
    block_comment,
    comment,
    costly_shared,
    flat,
    initialiser,
    literal,
    local_names,
    places,
    plain_type,
    subscripts,
)
from ._interface import Interface, Member
from ._program import inputs_of
from ._templates import filled

# Work on the parameters alone that takes this many operations is kept between samples.
_WORTH_KEEPING = 40
_ARGUMENTS = ("state", "parameters", "measured", "reference", "command")


class Source:
    """**Attributes:** `files`, the text of each by its name; `stack_bytes`."""

    def __init__(self, interface: Interface) -> None:
        self._interface, self._program = interface, interface.program
        self._name, self._law, program = interface.name, interface.program.law, interface.program
        self._real = f"{self._name}_real"
        self._dialect = Dialect(self._law.real, self._real)
        self._stored = {
            **places(Array("measured", program.measured.shape), program.measured),
            **places(Array("reference", program.reference.shape), program.reference),
            **places(Array(f"({self._real})state->sample"), program.number),
        }
        for owner, members in (("parameters", interface.parameters), ("state", interface.state)):
            for member in members:
                self._stored |= places(_member(owner, member), member.nodes)
        self._derived = costly_shared(program.results, _WORTH_KEEPING)
        self._sources = np.array(_in_order(inputs_of(self._derived)), object)
        self._first_readings = self._readings(flat(program.first_state.values()))
        self.stack_bytes, self._calls = 0, dict[str, str]()
        code = self._code()  # first, since the header gives its use of the stack
        self.files = {f"{self._name}.h": self._header(), f"{self._name}.c": code}

    def _readings(self, roots: Iterable[Node]) -> list[Node]:
        given = {*self._program.measured, *self._program.reference}
        return _in_order(inputs_of(roots) & given)

    def _new_inputs(self, shape: tuple[int, ...]) -> np.ndarray:
        nodes = [self._program.graph.input(self._law.real, Level.STEP) for _ in np.ndindex(shape)]
        return np.array(nodes, object).reshape(shape)

    def _function(self, roots: Sequence[Node], *more: tuple[Array, np.ndarray]) -> Function:
        stored = dict(self._stored)
        for array, nodes in more:
            stored |= places(array, nodes)
        reserved = [*_ARGUMENTS, *(array.name for array, _ in more), "start", "derive", self._real]
        return Function(self._dialect, roots, stored, self._program.origins, local_names(reserved))

    def _public(self, name: str, function: Function, arguments: Sequence[str]) -> str:
        unused = [f"(void){a};" for a in arguments if a not in _mentioned(function)]
        return self._defined(f"void {self._name}_{name}", function, arguments, unused)

    def _static(self, name: str, function: Function, purpose: str) -> str:
        arguments = _mentioned(function)
        self._calls[name] = f"{name}({', '.join(arguments)});"
        return (
            f"{comment(purpose)}\n{self._defined(f'static void {name}', function, arguments, [])}"
        )

    def _defined(
        self, head: str, function: Function, arguments: Sequence[str], first: list[str]
    ) -> str:
        self.stack_bytes = max(self.stack_bytes, function.stack_bytes)
        body = "\n".join((INDENT + line).rstrip() for line in [*first, *function.body])
        return f"{self._signature(head, arguments)}\n{{\n{body}\n}}"

    def _signature(self, head: str, arguments: Sequence[str]) -> str:
        types = dict.fromkeys(_ARGUMENTS, f"const {self._real}") | {
            "state": f"{self._name}_state",
            "parameters": f"const {self._name}_parameters",
            "command": self._real,
        }
        declared = [f"{types[argument]} *{argument}" for argument in arguments]
        lines = (", ".join(declared[k : k + 2]) for k in range(0, len(declared), 2))
        return f"{head}(" + f",\n {' ' * len(head)}".join(lines) + ")"

    def _kept(self) -> list[tuple[Array, np.ndarray]]:
        """The derived values, in an array for each type."""
        groups: dict[str, list[Node]] = {}
        for node in self._derived:
            name = "values" if node.dtype == self._law.real else f"{node.dtype.name}s"
            groups.setdefault(f"state->derived.{name}", []).append(node)
        return [(Array(name, (len(nodes),)), np.array(nodes)) for name, nodes in groups.items()]

    def _derive(self) -> str:
        function = self._function([*self._derived, *self._sources])
        for array, nodes in self._kept():
            function.assign(array, nodes)
        if self._sources.size:
            function.assign(Array("state->derived.sources", self._sources.shape), self._sources)
        return self._static("derive", function, "Works out what depends on the parameters alone.")

    def _start(self) -> str:
        first, members = self._program.first_state, self._interface.state
        tests = [_all(map(_is_finite, self._first_readings))] if self._first_readings else []
        function = self._function([*flat(first.values()), *tests], *self._kept())
        for member in members:
            function.assign(_member("state", member), first[member.label])
        for test in tests:
            function.write(f"state->waiting = {function.value(test, 'finite').operand} ? 0U : 1U;")
        return self._static("start", function, "Sets the law's state to its first value.")

    def _init(self) -> str:
        idle = self._program.idle
        function = self._function(list(idle), *self._kept())
        function.write("state->sample = 0U;", "state->skipped = 0U;", *self._calls.values())
        function.assign(Array("state->command", idle.shape), idle)
        return self._public("init", function, _ARGUMENTS[:4])

    def _step(self) -> str:
        program, names = self._program, Names()
        # Where each result is to be kept, and whether it may rightly be infinite.
        results = [(Array("state->command", program.command.shape), program.command, False)]
        for member in self._interface.state:
            first = program.first_state[member.label].flat
            endless = any(node.is_constant and np.isinf(node.data) for node in first)
            results.append((_member("state", member), program.next_state[member.label], endless))
        drafts = [
            (
                Array(names.new(kept.name.replace("state->", "next_")), kept.shape),
                self._new_inputs(kept.shape),
            )
            for kept, _, _ in results
        ]
        computed = flat(nodes for _, nodes, _ in results)
        checked = flat(
            nodes for (_, nodes), result in zip(drafts, results, strict=True) if not result[2]
        )
        usable = _all(map(_is_finite, [*self._readings(computed), *checked]))
        held = (
            Array("state->command", program.command.shape),
            self._new_inputs(program.command.shape),
        )
        before = (
            Array("state->derived.sources", self._sources.shape),
            self._new_inputs(self._sources.shape),
        )
        unchanged = [_all(map(Node.eq, self._sources, before[1]))] if self._sources.size else []

        function = self._function(
            [*computed, usable, *unchanged], *self._kept(), *drafts, held, before
        )
        for test in unchanged:
            changed = f"!{function.value(test, 'unchanged').operand}"
            function.write(f"if ({changed}) {{", INDENT + self._calls["derive"], "}")
        if self._first_readings:
            function.write("if (state->waiting != 0U) {", INDENT + self._calls["start"], "}")
        for (draft, _), (_, nodes, _) in zip(drafts, results, strict=True):
            function.declare(draft, self._law.real)
            function.assign(draft, nodes)
        function.write("", comment("A sample counts only if all that it read and gave is finite."))
        function.write(f"if ({function.value(usable, 'finite').text}) {{")
        with function.indented():
            for (_, nodes), (kept, _, _) in zip(drafts, results, strict=True):
                function.assign(kept, nodes)
            function.write("state->skipped = 0U;")
        function.write("} else {", f"{INDENT}state->skipped++;", "}", "state->sample++;")
        function.assign(Array("command", held[1].shape), held[1])
        return self._public("step", function, _ARGUMENTS)

    def _code(self) -> str:
        writers: list[Callable[[], str]] = [self._derive] * bool(self._derived)
        writers += [*[self._start] * bool(self._interface.state), self._init, self._step]
        functions = [write() for write in writers]
        defaults = [
            f"{INDENT}.{m.name} = {initialiser(self._law.parameters[m.label], INDENT)},"
            for m in self._interface.parameters
        ]
        return filled(
            "law.c",
            name=self._name,
            title=self._title(),
            defaults="\n".join(defaults or [f"{INDENT}.unused = 0U,"]),
            definitions="\n\n".join([*self._dialect.helpers.values(), *functions]),
        )

    def _title(self, *more: str) -> str:
        law, version = self._law, importlib.metadata.version("adaptivectl")
        return block_comment(
            f"{law.name} for {type(law.loop.plant).__name__}, sampled every {law.sample_time:g} s, "
            f"in {law.real}. Written by adaptivectl {version}; export it again to change it.",
            *more,
        )

    def _header(self) -> str:
        interface, fixed = self._interface, self._program.fixed
        remarks = [f"The local arrays of a call take {self.stack_bytes:,} bytes of stack."]
        if fixed:
            remarks.append(
                f"These parameters were built in, and cannot change: {', '.join(fixed)}."
            )
        own = [(f"{self._real} command[{self._program.command.size}];", "the last command")]
        own += [
            ("unsigned char waiting;", "1 until there are finite readings to start from")
        ] * bool(self._first_readings)
        if self._derived:
            own.append(("struct {", "kept until a parameter changes"))
            sources = [(Array("sources"), self._sources)] if self._sources.size else []
            for array, nodes in [*self._kept(), *sources]:
                name, kind = array.name.rpartition(".")[2], self._dialect.type(nodes[0].dtype)
                own.append((f"{INDENT}{kind} {name}[{nodes.size}];", ""))
            own.append(("} derived;", ""))
        clock = [
            ("unsigned long long sample;", "the law's clock: calls to step so far"),
            ("unsigned long skipped;", "how many of the latest samples in a row were not finite"),
        ]
        parameters = [self._declared(m, m.label) for m in interface.parameters]
        state = [self._declared(m, f"the law's {m.label}") for m in interface.state]
        return filled(
            "law.h",
            name=self._name,
            NAME=self._name.upper(),
            title=self._title(*remarks),
            real=plain_type(self._law.real),
            sample_time=literal(self._law.real.type(self._law.sample_time)),
            signals="\n\n".join(map(self._enumeration, interface.signals)),
            parameters=_table(parameters or [("unsigned char unused;", "the law has none")]),
            state=_table([*clock, *state, *own]),
            init=self._signature(f"void {self._name}_init", _ARGUMENTS[:4]),
            step=self._signature(f"void {self._name}_step", _ARGUMENTS),
        )

    def _declared(self, member: Member, about: str) -> tuple[str, str]:
        remarks = [about + f" [{member.unit}]" * bool(member.unit), member.remark]
        declaration = f"{self._real} {member.name}{subscripts(member.nodes.shape)};"
        return declaration, ", ".join(filter(None, remarks))

    def _enumeration(self, argument: str) -> str:
        signals, prefix = self._interface.signals[argument], f"{self._name}_{argument}".upper()
        names = Names([f"{prefix}_COUNT"])
        rows = [
            (f"{prefix}_{Names().new(s.name).upper()}", s.name + f" [{s.unit}]" * bool(s.unit))
            for s in signals
        ]
        entries = [(f"{names.new(n)} = {k},", about) for k, (n, about) in enumerate(rows)]
        about = "The entries of `{}`." if signals else "`{}` is not read, and may be null."
        table = _table([*entries, (f"{prefix}_COUNT = {len(signals)}", "")])
        return f"{comment(about.format(argument))}\nenum {{\n{table}\n}};"


def _member(owner: str, member: Member) -> Array:
    return Array(f"{owner}->{member.name}", member.nodes.shape)


def _mentioned(function: Function) -> list[str]:
    code = re.sub(r"/\*.*?\*/", "", "\n".join(function.body), flags=re.DOTALL)
    return [argument for argument in _ARGUMENTS if re.search(rf"(?<![>\w]){argument}\b", code)]


def _in_order(nodes: Iterable[Node]) -> list[Node]:
    return sorted(nodes, key=lambda node: node.index)


def _is_finite(node: Node) -> Node:
    return abs(node) < math.inf


def _all(tests: Iterable[Node]) -> Node:
    return functools.reduce(operator.and_, tests)


def _table(rows: Sequence[tuple[str, str]]) -> str:
    """Lines of code, with their comments in a column."""
    width = max(len(code) for code, _ in rows)
    lines = (f"{code:{width}} {comment(about)}" if about else code for code, about in rows)
    return "\n".join(INDENT + line for line in lines)
