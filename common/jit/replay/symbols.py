"""Symbolic numbers: they compute as their values do, and note what each result depended on."""

import math
import numbers
import operator
import re
from collections.abc import Callable
from typing import Any

_OPERATIONS = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": operator.truediv,
    "//": operator.floordiv,
    "%": operator.mod,
    "**": operator.pow,
    ">>": operator.rshift,
    "<<": operator.lshift,
}
_COMPARISONS = {
    "==": operator.eq,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
}
_NAME = re.compile(r"\b[vt]\d+\b")  # of a symbol or a new tensor


def names_in(lines: list[str]) -> set[str]:
    return set(_NAME.findall(" ".join(lines)))


class Guards:
    """Definitions of symbols and the conditions on them, in the order in which they were met."""

    def __init__(self) -> None:
        self.constants: dict[str, Any] = {}
        self._names: dict[int, str] = {}  # of the constants, by id
        self._symbols: dict[str, Symbol] = {}  # by definition, so that none is computed twice
        self._lines: dict[str, Symbol | None] = {}  # a condition has no symbol

    def define(self, text: str, value: Any, stand_in: Any = None, kind: Any = None) -> "Symbol":
        if text not in self._symbols:
            kind = kind or (IntSymbol if isinstance(value, int) else Symbol)
            symbol = kind(self, f"v{len(self._symbols)}", value, stand_in)
            self._symbols[text] = self._lines[text] = symbol
        return self._symbols[text]

    def require(self, condition: str) -> None:
        self._lines.setdefault(condition)

    def source_of(self, x: Any) -> str:
        if isinstance(x := simplified(x), Symbol):
            return x.name
        if x is None or type(x) in (int, bool, str):
            return repr(x)
        name = self._names.setdefault(id(x), f"c{len(self._names)}")
        self.constants[name] = x
        return name

    def names_behind(self, uses: list[str]) -> set[str]:
        """The names in those lines, and in the definitions that they depend on."""
        names = names_in(uses)
        for text, symbol in reversed(self._symbols.items()):
            if symbol.name in names:
                names.update(_NAME.findall(text))
        return names

    def source(self, uses: list[str]) -> tuple[list[str], list[str]]:
        """The guards, and then those definitions that must wait for the allocations."""
        needed = names_in(uses)
        early: list[str] = []
        late: list[str] = []
        for text, symbol in reversed(self._lines.items()):
            if symbol is None:
                early.append(f"if not ({text}): return MISS")
            elif (bounds := symbol.bounds()) or symbol.name in needed:
                if bounds:
                    early.append(f"if not ({bounds}): return MISS")
                (early if symbol.stand_in is None else late).append(f"{symbol.name} = {text}")
            else:
                continue
            needed.update(_NAME.findall(text))
        return early[::-1], late[::-1]


def _arithmetic(sign: str, reflected: bool = False) -> Callable[[Any, Any], Any]:
    def method(self: "Symbol", other: Any) -> Any:
        if not isinstance(other, numbers.Real):
            return NotImplemented
        return _compute(other, sign, self) if reflected else _compute(self, sign, other)

    return method


def _comparison(sign: str) -> Callable[[Any, Any], Any]:
    def method(self: "Symbol", other: Any) -> Any:
        return _compare(self, sign, other) if isinstance(other, numbers.Real) else NotImplemented

    return method


@numbers.Real.register
class Symbol:
    """A value that changes between calls. A comparison gives a plain bool, and leaves a guard.

    The address of a new tensor is not known when the guards run. It has a `stand_in` that is
    compared in its place, and is as aligned, and as far from all other tensors, as it will be.
    """

    def __init__(self, guards: Guards, name: str, value: Any, stand_in: Any = None) -> None:
        self.guards, self.name, self.value, self.stand_in = guards, name, value, stand_in
        self.least, self.most = -math.inf, math.inf  # as the guards on an integer bound it
        self.excluded: set[int] = set()
        self.equal: Any = None  # a number or an earlier symbol, once a guard has said so

    __add__, __radd__ = _arithmetic("+"), _arithmetic("+", reflected=True)
    __sub__, __rsub__ = _arithmetic("-"), _arithmetic("-", reflected=True)
    __mul__, __rmul__ = _arithmetic("*"), _arithmetic("*", reflected=True)
    __truediv__, __rtruediv__ = _arithmetic("/"), _arithmetic("/", reflected=True)
    __floordiv__, __rfloordiv__ = _arithmetic("//"), _arithmetic("//", reflected=True)
    __mod__, __rmod__ = _arithmetic("%"), _arithmetic("%", reflected=True)
    __pow__, __rshift__, __lshift__ = map(_arithmetic, ("**", ">>", "<<"))
    __eq__, __lt__, __le__, __gt__, __ge__ = map(_comparison, _COMPARISONS)

    def __getitem__(self, index: int) -> "Symbol":
        return self.guards.define(f"{self.name}[{index}]", self.value[index], kind=Symbol)

    __iter__ = None

    def __neg__(self) -> Any:
        return self * -1

    def __abs__(self) -> Any:
        return apply(abs, self)

    def __bool__(self) -> bool:
        return bool(self != 0)

    def __float__(self) -> float:
        return float(self.fixed())

    def __repr__(self) -> str:
        return repr(self.value)

    def __format__(self, spec: str) -> str:
        return format(self.value, spec)

    def fixed(self) -> Any:
        """The plain value. The recording then serves no other."""
        if self.stand_in is not None:
            raise TypeError("an address is not known while recording: launch with run_program")
        _compare(self, "==", self.value)
        return self.value

    def bounds(self) -> str:
        if self.least == self.most:
            return f"{self.name} == {self.least}"
        sides = [f"{self.name} != {x}" for x in self.excluded if self.least < x < self.most]
        sides += [f"{self.name} >= {self.least}"] if self.least > -math.inf else []
        sides += [f"{self.name} <= {self.most}"] if self.most < math.inf else []
        return " and ".join(sides)


@numbers.Integral.register
class IntSymbol(Symbol):
    def __index__(self) -> int:
        return int(self.fixed())

    def narrow(self, sign: str, limit: int, holds: bool) -> None:
        """Folds a comparison with a constant into the bounds, so that many make one guard."""
        if sign != "==":
            first_above = limit + (sign in (">", "<="))  # where the answer changes
            if self.value >= first_above:
                self.least = max(self.least, first_above)
            else:
                self.most = min(self.most, first_above - 1)
        elif holds:
            self.least = self.most = limit
        else:
            self.excluded.add(limit)
        while self.least in self.excluded:
            self.least += 1
        while self.most in self.excluded:
            self.most -= 1
        if self.least == self.most:
            self.equal = self.value


def simplified(x: Any) -> Any:
    while isinstance(x, Symbol) and x.equal is not None:
        x = x.equal
    return x


def value_of(x: Any) -> Any:
    return x.value if isinstance(x, Symbol) else x


def _in_guards(x: Any) -> Any:
    return simplified(x.stand_in if isinstance(x, Symbol) and x.stand_in is not None else x)


def apply(function: Callable[..., Any], *operands: Any, template: str = "") -> Any:
    """A pure function of numbers, with no guard. Prefer `apply(max, x, y)` to `max(x, y)`."""
    operands = tuple(map(simplified, operands))
    symbols = [x for x in operands if isinstance(x, Symbol)]
    if not symbols:
        return function(*operands)
    guards, stand_in = symbols[0].guards, None
    if any(x.stand_in is not None for x in symbols):
        stand_in = apply(function, *map(_in_guards, operands), template=template)
    sources = [guards.source_of(x) for x in operands]
    text = template.format(*sources) or f"{guards.source_of(function)}({', '.join(sources)})"
    return guards.define(text, function(*map(value_of, operands)), stand_in)


def _compute(x: Any, sign: str, y: Any) -> Any:
    x, y = simplified(x), simplified(y)
    if sign in "+*" and not isinstance(x, Symbol):
        x, y = y, x
    if isinstance(x, IntSymbol) and isinstance(y, int):
        if (sign, y) in (("+", 0), ("-", 0), ("*", 1), ("//", 1)):
            return x
        if (sign, y) == ("*", 0):
            return 0
    return apply(_OPERATIONS[sign], x, y, template=f"{{}} {sign} {{}}")


def _compare(x: Any, sign: str, y: Any) -> bool:
    x, y = _in_guards(x), _in_guards(y)
    holds = bool(_COMPARISONS[sign](value_of(x), value_of(y)))
    if not isinstance(x, Symbol):
        return holds if not isinstance(y, Symbol) else bool(_COMPARISONS[sign](x, y))
    if isinstance(x, IntSymbol) and isinstance(y, int):
        x.narrow(sign, int(y), holds)
    if isinstance(x, IntSymbol) and (x is y or isinstance(y, int)):
        return holds
    x.guards.require(f"{'' if holds else 'not '}{x.name} {sign} {x.guards.source_of(y)}")
    if sign == "==" and holds and isinstance(x, IntSymbol) and isinstance(y, IntSymbol):
        earlier, later = sorted((x, y), key=lambda symbol: int(symbol.name[1:]))
        later.equal = earlier
    return holds
