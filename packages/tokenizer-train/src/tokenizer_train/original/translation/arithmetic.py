"""The expressions of `${eval:'...'}`. They may do arithmetic, and nothing else that Python could run."""

import ast

from simpleeval import DEFAULT_OPERATORS, InvalidExpression, SimpleEval

from trainkeel.errors import UserError

MAX_LENGTH = 1000
MAX_EXPONENT = 100
LARGEST = 1e30
OPERATORS = (ast.Add, ast.Sub, ast.Mult, ast.Div, ast.FloorDiv, ast.Mod, ast.USub, ast.UAdd)


def calculate(expression: object) -> int | float:
    """Evaluate an expression of numbers, arithmetic operators, `int`, `round`, `min` and `max`."""
    text = str(expression).strip()
    operators = {kind: DEFAULT_OPERATORS[kind] for kind in OPERATORS} | {ast.Pow: _power}
    evaluator = SimpleEval(operators, {"int": int, "round": _round, "min": min, "max": max}, names={})
    # simpleeval would also accept attributes, indexing and conditions.
    evaluator.nodes = {kind: evaluator.nodes[kind] for kind in (ast.UnaryOp, ast.BinOp, ast.Call)}
    evaluator.nodes[ast.Constant] = lambda node: _checked(node.value)
    try:
        if len(text) > MAX_LENGTH:
            raise ValueError(f"it is longer than {MAX_LENGTH} characters")
        return _checked(evaluator.eval(text, ast.parse(text, mode="eval").body))
    except InvalidExpression:
        reason = "only arithmetic and int, round, min, max are allowed"
    except (SyntaxError, ValueError, TypeError, ArithmeticError, RecursionError, MemoryError) as error:
        reason = str(error)
    raise UserError(f"cannot calculate {text[:80]!r}: {reason}")


def _checked(value: object, limit: float = LARGEST) -> float:
    if not isinstance(value, int | float) or not abs(value) <= limit:
        raise ValueError(f"a value is not a real number up to {limit:g}")
    return value


# A large exponent, or number of digits to round to, could take hours. simpleeval's own limit is in the millions.
def _power(base: float, exponent: float) -> float:
    return _checked(base ** _checked(exponent, MAX_EXPONENT))


def _round(number: float, digits: int | None = None) -> float:
    _checked(digits or 0, MAX_EXPONENT)
    return round(number, digits)
