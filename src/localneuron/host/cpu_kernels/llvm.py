"""A small builder of LLVM IR, in which each Python operator on a `Value` emits an instruction."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager


def vector(lanes: int, element: str) -> str:
    return f"<{lanes} x {element}>"


class Value:
    """An SSA value of a `Function`."""

    def __init__(self, code: Function, type: str, name: str) -> None:
        self.code, self.type, self.name = code, type, name

    def __str__(self) -> str:
        return f"{self.type} {self.name}"

    @property
    def lanes(self) -> int:
        return int(self.type[1:].split()[0]) if self.type[0] == "<" else 0

    @property
    def element(self) -> str:
        return self.type.rstrip(">").split()[-1]

    def _like(self, other: Index) -> Value:
        return other if isinstance(other, Value) else self.code.constant(other, self.type)

    def apply(self, op: str, other: Index) -> Value:
        return self.code.emit(self.type, f"{op} {self}, {self._like(other).name}")

    def compare(self, test: str, other: Index) -> Value:
        """`test` is an instruction with its predicate, such as `icmp ult`."""
        type = vector(self.lanes, "i1") if self.lanes else "i1"
        return self.code.emit(type, f"{test} {self}, {self._like(other).name}")

    def __add__(self, other: Index) -> Value:
        """Add. On a pointer, the offset is in bytes."""
        if self.type == "ptr":
            return self.code.emit("ptr", f"getelementptr i8, {self}, {self.code.index(other)}")
        return self.apply("fadd" if self.element == "float" else "add", other)

    __radd__ = __add__

    def __sub__(self, other: Index) -> Value:
        return self.apply("sub", other)

    def __rsub__(self, other: int) -> Value:
        return self._like(other) - self

    def __mul__(self, other: Index) -> Value:
        return self.apply("mul", other)

    __rmul__ = __mul__

    def __floordiv__(self, other: Index) -> Value:
        return self.apply("udiv", other)

    def __mod__(self, other: Index) -> Value:
        return self.apply("urem", other)

    def __divmod__(self, other: Index) -> tuple[Value, Value]:
        return self // other, self % other

    def __and__(self, other: Index) -> Value:
        return self.apply("and", other)

    def __or__(self, other: Index) -> Value:
        return self.apply("or", other)

    def __lshift__(self, other: Index) -> Value:
        return self.apply("shl", other)

    def __rshift__(self, other: Index) -> Value:
        return self.apply("lshr", other)

    def __lt__(self, other: Index) -> Value:
        return self.compare("icmp slt", other)

    def equals(self, other: Index) -> Value:
        return self.compare("icmp eq", other)

    def select(self, if_true: Value, if_false: Index) -> Value:
        return self.code.emit(if_true.type, f"select {self}, {if_true}, {if_true._like(if_false)}")

    def at_most(self, limit: Index) -> Value:
        return (self < limit).select(self, limit)

    def cast(self, op: str, element: str) -> Value:
        type = vector(self.lanes, element) if self.lanes else element
        return self.code.emit(type, f"{op} {self} to {type}")

    def bitcast(self, type: str) -> Value:
        return self.code.emit(type, f"bitcast {self} to {type}")

    def shuffle(self, other: Value, picks: Sequence[int]) -> Value:
        mask = f"{vector(len(picks), 'i32')} <{', '.join(f'i32 {pick}' for pick in picks)}>"
        return self.code.emit(vector(len(picks), self.element), f"shufflevector {self}, {other}, {mask}")

    def spread(self, lanes: int) -> Value:
        return self.bitcast(vector(1, self.type)).shuffle_first(lanes)

    def shuffle_first(self, lanes: int) -> Value:
        return self.shuffle(self, [0] * lanes)

    def load(self, type: str, again: bool = False) -> Value:
        """Load through this pointer. With `again` the load is volatile, so LLVM must repeat it."""
        return self.code.emit(type, f"load {'volatile ' if again else ''}{type}, {self}, align 2")

    def in_order(self) -> Value:
        """Return the same vector, pinned before any later volatile load. It costs no instruction."""
        return self.code.emit(self.type, f'call {self.type} asm sideeffect "", "=v,0"({self})')

    def store(self, value: Index) -> None:
        self.code.line(f"store {self.code.index(value)}, {self}, align 2")

    def fetch_add(self, amount: Index) -> Value:
        return self.code.emit("i64", f"atomicrmw add {self}, {self.code.index(amount)} acq_rel")

    def load_atomic(self) -> Value:
        return self.code.emit("i64", f"load atomic i64, {self} acquire, align 8")

    def exchange(self, word: Index) -> Value:
        return self.code.emit("i64", f"atomicrmw xchg {self}, {self.code.index(word)} acq_rel")

    def exchange_if(self, expected: int, word: int) -> Value:
        """Store `word` if the memory holds `expected`, and return whether it did."""
        pair = self.code.emit("{i64, i1}", f"cmpxchg {self}, i64 {expected}, i64 {word} acq_rel acquire")
        return self.code.emit("i1", f"extractvalue {pair}, 1")


Index = Value | int


class Variable:
    """A value that loops and branches can change. LLVM keeps it in a register."""

    def __init__(self, first: Value) -> None:
        self._type, self._slot = first.type, first.code.allocate(first.type)
        self.set(first)

    def get(self) -> Value:
        return self._slot.load(self._type)

    def set(self, value: Value) -> None:
        self._slot.store(value)


class Function:
    """An LLVM function that is being written."""

    def __init__(self, name: str, result: str, parameters: Sequence[str]) -> None:
        self.parameters = [Value(self, type, f"%p{number}") for number, type in enumerate(parameters)]
        self.declarations: dict[str, None] = {}
        self._header = f"define {result} @{name}({', '.join(map(str, self.parameters))}) #0 {{"
        self._allocations: list[str] = []
        self._lines: list[str] = []
        self._numbers = itertools.count()

    def __str__(self) -> str:
        return "\n".join([self._header, *self._allocations, *self._lines, "}"])

    def line(self, text: str) -> None:
        self._lines.append(text)

    def emit(self, type: str, instruction: str) -> Value:
        value = Value(self, type, f"%v{next(self._numbers)}")
        self.line(f"{value.name} = {instruction}")
        return value

    def constant(self, number: int, type: str = "i64") -> Value:
        if not number:
            return Value(self, type, "zeroinitializer")
        element = type.rstrip(">").split()[-1]
        return Value(self, type, str(number) if element == type else f"splat ({element} {number})")

    def index(self, value: Index) -> Value:
        return value if isinstance(value, Value) else self.constant(value)

    def allocate(self, type: str) -> Value:
        """Allocate a slot on the stack."""
        slot = Value(self, "ptr", f"%v{next(self._numbers)}")
        self._allocations.append(f"{slot.name} = alloca {type}, align 64")
        return slot

    def repeated(self, word: int, size: int) -> Value:
        """Declare a constant of at least `size` bytes, in which each 32 bits are `word`."""
        name, value = f"@repeated{word}.{size}", self.constant(word, vector(size // 4 + 1, "i32"))
        self.declarations[f"{name} = internal constant {value}, align 64"] = None
        return Value(self, "ptr", name)

    def shared_words(self, name: str, count: int) -> Value:
        """Declare a writable global of `count` words, which Python can find by its name."""
        self.declarations[f"@{name} = global [{count} x i64] zeroinitializer, align 64"] = None
        return Value(self, "ptr", f"@{name}")

    def text(self, name: str, words: str) -> Value:
        self.declarations[f'@{name} = internal constant [{len(words) + 1} x i8] c"{words}\\00"'] = None
        return Value(self, "ptr", f"@{name}")

    def call(self, result: str, target: str | Value, *arguments: Value) -> Value:
        """Emit a call. `target` is a pointer, or the name of an intrinsic or of a C function."""
        if isinstance(target, str):
            self.declarations[f"declare {result} @{target}({', '.join(x.type for x in arguments)})"] = None
        name = f"@{target}" if isinstance(target, str) else target.name
        instruction = f"call {result} {name}({', '.join(map(str, arguments))})"
        if result != "void":
            return self.emit(result, instruction)
        self.line(instruction)
        return Value(self, "void", "")

    def _label(self) -> str:
        return f"b{next(self._numbers)}"

    @contextmanager
    def when(self, condition: Value) -> Iterator[None]:
        body, after = self._label(), self._label()
        self.line(f"br {condition}, label %{body}, label %{after}\n{body}:")
        yield
        self.line(f"br label %{after}\n{after}:")

    @contextmanager
    def repeat(self) -> Iterator[Variable]:
        """Emit a do-while loop, which repeats while its body leaves the variable true."""
        body, after = self._label(), self._label()
        goes_on = Variable(self.constant(0, "i1"))
        self.line(f"br label %{body}\n{body}:")
        yield goes_on
        self.line(f"br {goes_on.get()}, label %{body}, label %{after}\n{after}:")

    def range(self, count: Index, step: int = 1) -> Iterator[Value]:
        """Emit a counted loop, for use with `for`. Its body runs at least once."""
        if isinstance(count, int) and count <= step:
            yield self.constant(0)
            return
        counter = Variable(self.constant(0))
        with self.repeat() as goes_on:
            yield (index := counter.get())
            counter.set(following := index + step)
            goes_on.set(following < count)
