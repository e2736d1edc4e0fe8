"""Public names and their signatures. They are read from the source, so library versions cannot change them."""

import ast
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Literal, NamedTuple

from tools.reference.packages import INTERNAL, ROOT

RECORDS = {"dataclass", "NamedTuple", "PyTreeNode"}  # Their fields are the constructor's arguments.
SPECIAL = {"__call__", "__contains__", "__enter__", "__getitem__", "__iter__", "__len__", "__next__"}


class Name(NamedTuple):
    name: str
    kind: Literal["class", "def", "attribute"]
    arguments: ast.arguments | None = None  # None for a class whose constructor is internal, or another library's.
    returns: ast.expr | None = None  # Or an attribute's type.
    docstring: str = ""
    members: tuple["Name", ...] = ()

    @property
    def summary(self) -> str:
        """The docstring's first paragraph, on one line."""
        return " ".join(self.docstring.partition("\n\n")[0].split())


def exports(module: str) -> list[Name]:
    """Describe the names in the module's `__all__`, or else all that its stub imports. Submodules are left out."""
    body = _body(module)
    listed = [node.value for node in body if isinstance(node, ast.Assign) and ast.unparse(node.targets[0]) == "__all__"]
    imported = [alias.asname or alias.name for node in body if isinstance(node, ast.ImportFrom) for alias in node.names]
    names = sorted(ast.literal_eval(listed[0]) if listed else imported, key=lambda name: (name.lower(), name))
    return [_describe(module, name) for name in names if not _file(f"{module}.{name}")]


def _describe(module: str, name: str) -> Name:
    if (found := _definition(module, name)) is None:
        raise LookupError(f"{module}.{name} is exported, but its definition was not found")
    module, node = found
    if isinstance(node, ast.ClassDef):
        return _class(module, node)._replace(name=name)
    if isinstance(node, ast.FunctionDef):
        return Name(name, "def", node.args, node.returns, _docstring(node))
    return Name(name, "attribute")


@cache
def _file(module: str) -> Path | None:
    stem = module.replace(".", "/")
    files = (ROOT.glob(f"packages/*/src/{stem}{end}") for end in ("/__init__.pyi", "/__init__.py", ".py"))
    # The comparison is for file systems that ignore case, where the class Run would pass for run.py.
    return next((path for found in files for path in found if path in path.parent.iterdir()), None)


@cache
def _body(module: str) -> list[ast.stmt]:
    return ast.parse(path.read_text("utf-8")).body if (path := _file(module)) else []


def _definition(module: str, name: str) -> tuple[str, ast.stmt] | None:
    """Follow imports and aliases to the statement that defines a name. None: it is another library's."""
    for node in reversed(_body(module)):  # The last one holds, as after overloads.
        match node:
            case ast.FunctionDef() | ast.ClassDef() if node.name == name:
                return module, node
            case ast.Assign(targets=[ast.Name(id=target)]) | ast.AnnAssign(target=ast.Name(id=target)) if (
                target == name
            ):
                return (isinstance(node.value, ast.Name) and _definition(module, node.value.id)) or (module, node)
            case ast.ImportFrom():
                for alias in node.names:
                    if (alias.asname or alias.name) == name:  # Only a package's stub imports relatively.
                        return _definition(f"{module}.{node.module}" if node.level else str(node.module), alias.name)
    return None


def _lineage(module: str, node: ast.ClassDef) -> Iterator[ast.ClassDef]:
    """The class's own bases, the furthest first, and then itself."""
    for base in reversed(node.bases):
        found = _definition(module, ast.unparse(base).partition("[")[0])
        if found and isinstance(found[1], ast.ClassDef):
            yield from _lineage(found[0], found[1])
    yield node


def _class(module: str, node: ast.ClassDef) -> Name:
    lineage = list(_lineage(module, node))
    fields: dict[str, ast.AnnAssign] = {}
    members: dict[str, Name] = {}
    for item in (item for ancestor in lineage for item in ancestor.body):
        if isinstance(item, ast.FunctionDef) and "setter" not in _words(item.decorator_list):
            method = _method(item)
            inherited = members[item.name].docstring if item.name in members else ""
            members[item.name] = method._replace(docstring=method.docstring or inherited)
        elif isinstance(item, ast.AnnAssign):
            fields[ast.unparse(item.target)] = item
    arguments = members["__init__"].arguments if "__init__" in members else None
    if arguments is None and any(RECORDS & _words(each.decorator_list + each.bases) for each in lineage):
        arguments = _record_arguments(fields, any("kw_only=True" in ast.unparse(x) for x in node.decorator_list))
    else:
        members = {name: Name(name, "attribute", returns=item.annotation) for name, item in fields.items()} | members
    internal = list(members) if node.name.endswith("Config") else INTERNAL.get(node.name, "").split()
    public = tuple(x for name, x in members.items() if name not in internal and (name[0] != "_" or name in SPECIAL))
    docstring = _docstring(node)
    if "__init__" in members:  # The constructor's arguments may be described in either place.
        docstring += f"\n\n{members['__init__'].docstring}"
    return Name(node.name, "class", None if "__init__" in internal else arguments, None, docstring, public)


def _method(node: ast.FunctionDef) -> Name:
    decorators, a = _words(node.decorator_list), node.args
    if decorators & {"property", "cached_property"}:
        return Name(node.name, "attribute", None, node.returns, _docstring(node))
    if "staticmethod" not in decorators:
        only, plain = (a.posonlyargs[1:], a.args) if a.posonlyargs else ([], a.args[1:])
        a = ast.arguments(only, plain, a.vararg, a.kwonlyargs, a.kw_defaults, a.kwarg, a.defaults)
    return Name(node.name, "def", a, node.returns, _docstring(node))


def _record_arguments(fields: dict[str, ast.AnnAssign], by_keyword: bool) -> ast.arguments:
    arguments, defaults = [], list[ast.expr]()
    for name, field in fields.items():
        text = ast.unparse(field)
        if "ClassVar" in text or "init=False" in text:
            continue
        arguments.append(ast.arg(name, field.annotation))
        match field.value:
            case ast.Call(func=ast.Name(id="at_least" | "within" | "fixed"), args=[default, *_]):
                defaults.append(default)
            case ast.Call(keywords=keywords) if "field" in _words([field.value]):
                options = {keyword.arg: keyword.value for keyword in keywords}
                if options.keys() & {"default", "default_factory"}:
                    defaults.append(options.get("default", ast.Constant(...)))
            case ast.expr():
                defaults.append(field.value)
    if by_keyword:  # A config, all of whose fields have defaults.
        return ast.arguments([], [], None, arguments, list(defaults), None, [])
    return ast.arguments([], arguments, None, [], [], None, defaults)


def _words(nodes: list[ast.expr]) -> set[str]:
    """Return the last part of each dotted name, without a call's arguments."""
    return {ast.unparse(node).partition("(")[0].rpartition(".")[2] for node in nodes}


def _docstring(node: ast.FunctionDef | ast.ClassDef) -> str:
    return ast.get_docstring(node) or ""
