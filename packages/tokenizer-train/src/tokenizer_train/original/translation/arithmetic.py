"""The expressions of `${eval:'...'}`: arithmetic, and nothing else that Python could run."""

import ast
import operator
from collections.abc import Callable
from typing import Any

from trainkeel.errors import UserError

MAX_LENGTH = 1000
LARGEST = 1e30
FUNCTIONS: dict[str, Callable[..., Any]] = {"int": int, "round": round, "min": min, "max": max}
OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: operator.pow,
    ast.USub: operator.neg,
    ast.UAdd: operator.pos,
}


def calculate(expression: object) -> int | float:
    text = str(expression).strip()
    try:
        if len(text) > MAX_LENGTH:
            raise ValueError(f"it is longer than {MAX_LENGTH} characters")
        return _value(ast.parse(text, mode="eval").body)
    except (SyntaxError, ValueError, TypeError, ArithmeticError, RecursionError, MemoryError) as error:
        raise UserError(f"cannot calculate {text[:80]!r}: {error}") from None


def _value(node: ast.expr) -> float:
    match node:
        case ast.Constant(value=int() | float() as number):
            result = number
        case ast.UnaryOp(op, operand) if type(op) in OPERATORS:
            result = OPERATORS[type(op)](_value(operand))
        case ast.BinOp(left, op, right) if type(op) in OPERATORS:
            a, b = _value(left), _value(right)
            result = OPERATORS[type(op)](a, _small(b) if isinstance(op, ast.Pow) else b)
        case ast.Call(ast.Name(name), arguments, []) if name in FUNCTIONS:
            values = [_value(argument) for argument in arguments]
            result = FUNCTIONS[name](*(values[:1] + [_small(x) for x in values[1:]] if name == "round" else values))
        case _:
            raise ValueError(f"only arithmetic and {', '.join(FUNCTIONS)} are allowed")
    if isinstance(result, complex) or not abs(result) <= LARGEST:
        raise ValueError(f"a result is not a real number up to {LARGEST:g}")
    return result


def _small(exponent: float) -> float:
    if abs(exponent) > 100:
        raise ValueError("an exponent is above 100")
    return exponent
