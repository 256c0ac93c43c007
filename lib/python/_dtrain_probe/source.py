"""Reads the user's source for what it does to variables, sys.path and other modules.

A spare must know before any of that code has run whether it will do the same as last time. So an effect is
*fixed* only if its value and the conditions around it are made of literals, the file's path, the command line
and variables that no restart changes.
"""

from __future__ import annotations

import ast
import os
import re
from typing import NamedTuple

from .origin import dotenv_files

PATH = "sys.path"
ANY_VARIABLE = "*"

_PER_ATTEMPT = {"TORCHELASTIC_RESTART_COUNT", "TORCHELASTIC_ERROR_FILE", "DTRAIN_ATTEMPT"}
_FIXED_NAME = re.compile(
    r"__file__|__name__|__package__|str|int|float|bool|len|min|max|dict|list|tuple"
    r"|os\.(environ|getenv|getcwd|cpu_count|fspath|name|sep|pathsep|pardir|curdir)"
    r"|os\.path\.(join|dirname|basename|abspath|realpath|normpath|expanduser|split|sep|pardir)"
    r"|sys\.(path|argv|platform|version_info|executable|prefix)|pathlib\.(Pure)?Path"
)
_FIXED_ATTRIBUTE = re.compile(
    r"get|items|keys|values|format|join|r?split|lower|upper|strip|replace|startswith|endswith"
    r"|parents?|name|stem|resolve|absolute|as_posix|joinpath|expanduser|home|cwd"
)
_OPERATIONS = (
    *(ast.JoinedStr, ast.FormattedValue, ast.BinOp, ast.BoolOp, ast.UnaryOp, ast.Compare, ast.IfExp),
    *(ast.Tuple, ast.List, ast.Set, ast.Dict, ast.Subscript, ast.Slice, ast.Call, ast.keyword),
)
_SETS_VARIABLE = re.compile(r"os\.environ\.(setdefault|pop)|os\.(putenv|unsetenv)")
_EDITS_PATH = re.compile(r"sys\.path\.(insert|append|extend|remove|pop)|site\.addsitedir")
_PATCHES = re.compile(r"sys\.(meta_path|path_hooks|modules)\.(insert|append|setdefault|update|pop)")
# Settings that are read when they are used, and not when a package loads.
_HARMLESS_TARGET = re.compile(
    r"torch\.backends\..*|.*\.config\..*|ssl\..*|sys\.(dont_write_bytecode|\w*hook)"
)
_DEEPEST_CALL = 8


class Effect(NamedTuple):
    position: tuple[int, ...]  # The line in the module, and then in each function on the way to it.
    place: str
    names: set[str]  # Variables or PATH. It may hold more than were set.
    reads: set[str] | None  # The variables that it may depend on. None if it is not fixed.
    patched: str  # Or else what it assigns to in another module, as "torch.load".


class Module:
    def __init__(self, file: str, shown: str) -> None:
        with open(file, "rb") as source:
            self.tree = ast.parse(source.read())
        self.file, self.shown = file, shown
        self.imported: dict[str, str] = {}
        self.import_lines: set[int] = set()
        for node in ast.walk(self.tree):
            if isinstance(node, (ast.Import, ast.ImportFrom)):
                self._note_import(node)
        self.functions = {node.name: node for node in self.tree.body if isinstance(node, ast.FunctionDef)}
        self.values: dict[str, set[str] | None] = {}
        self.effects: list[Effect] = []

    def _note_import(self, node: ast.Import | ast.ImportFrom) -> None:
        self.import_lines.update(range(node.lineno, (getattr(node, "end_lineno", 0) or node.lineno) + 1))
        for alias in node.names:
            if isinstance(node, ast.ImportFrom):
                self.imported[alias.asname or alias.name] = f"{node.module}.{alias.name}"
            else:
                top = alias.name.partition(".")[0]
                self.imported[alias.asname or top] = alias.name if alias.asname else top


class Sources:
    """The user's modules."""

    def __init__(self, files: dict[str, str]) -> None:
        """`files` gives the name by which to show each."""
        self.modules = {file: Module(file, shown) for file, shown in files.items() if file.endswith(".py")}
        self.unfixed = set(_PER_ATTEMPT)
        self.visited: set[tuple[int, int, bool]] = set()
        for module in reversed(list(self.modules.values())):
            _Scope(self, module, module, (), module.values).read(module.tree.body, set())

    def function(self, caller: Module, name: str) -> tuple[Module, ast.FunctionDef] | None:
        """A function of `caller`, or of any module if the name is an imported one."""
        last = name.rpartition(".")[2]
        for module in self.modules.values() if "." in name else [caller]:
            if last in module.functions:
                return module, module.functions[last]
        return None


class _Scope:
    """The body of a module or a function. A fixed value is the set of strings that it is made of."""

    def __init__(
        self,
        sources: Sources,
        running: Module,
        module: Module,
        calls: tuple[int, ...],
        values: dict[str, set[str] | None],
    ) -> None:
        self._sources, self._running, self._module = sources, running, module
        self._calls, self._values = calls, values

    def read(self, body: list[ast.stmt], condition: set[str] | None) -> None:
        for node in body:
            if isinstance(node, (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)):
                continue
            inner = condition
            if isinstance(node, ast.If):
                inner = _joined(condition, self._value(node.test))
            elif isinstance(node, ast.For):
                inner = _joined(condition, self._value(node.iter))
                self._assign(node.target, inner, node)
            elif not isinstance(node, (ast.With, ast.Try)):
                inner = None
            self._read_own_part(node, condition)
            self.read([*getattr(node, "body", ()), *getattr(node, "orelse", ())], inner)
            for branch in (*getattr(node, "handlers", ()), *getattr(node, "cases", ())):
                self.read(branch.body, None)
            self.read(getattr(node, "finalbody", []), condition)
            if isinstance(node, ast.If) and any(isinstance(each, ast.Return) for each in ast.walk(node)):
                condition = inner

    def _read_own_part(self, node: ast.stmt, condition: set[str] | None) -> None:
        for part in ast.iter_child_nodes(node):
            for call in ast.walk(part) if isinstance(part, ast.expr) else ():
                if isinstance(call, ast.Call):
                    # A call within an expression may depend on the rest of it, as after `and`.
                    self._call(call, condition if call is part else None)
        if isinstance(node, (ast.Assign, ast.AugAssign, ast.AnnAssign)) and node.value is not None:
            value = _joined(condition, self._value(node.value))
            for target in node.targets if isinstance(node, ast.Assign) else [node.target]:
                before = self._value(target) if isinstance(node, ast.AugAssign) else set()
                self._assign(target, _joined(value, before), node)
        for target in node.targets if isinstance(node, ast.Delete) else ():
            self._assign(target, condition, node)

    def _assign(self, target: ast.expr, value: set[str] | None, node: ast.stmt) -> None:
        if isinstance(target, ast.Name):
            self._values[target.id] = value
            return
        for element in getattr(target, "elts", ()):
            self._assign(element, value, node)
        name = self._name(target.value if isinstance(target, ast.Subscript) else target)
        if name == "os.environ":
            key = self._value(target.slice) if isinstance(target, ast.Subscript) else self._mentioned(node)
            self._add(node, key, value)
        elif name == PATH:
            self._add(node, {PATH}, value)
        elif "." in name and not _HARMLESS_TARGET.fullmatch(name):
            self._add(node, set(), None, patched=name)
        elif name in self._values:
            self._values[name] = _joined(self._values[name], value)

    def _call(self, call: ast.Call, condition: set[str] | None) -> None:
        name = self._name(call.func)
        value = _joined(condition, *map(self._value, [*call.args, *call.keywords]))
        if _SETS_VARIABLE.fullmatch(name) and call.args:
            self._add(call, self._value(call.args[0]), value)
        elif name == "os.environ.update":
            self._add(call, value or self._mentioned(call), value)
        elif name == "dotenv.load_dotenv":
            is_plain = not call.args and all(each.arg in ("override", "verbose") for each in call.keywords)
            self._add(call, _dotenv_names(self._module.file) if is_plain else None, value)
        elif _EDITS_PATH.fullmatch(name):
            self._add(call, {PATH}, value)
        elif _PATCHES.fullmatch(name):
            self._add(call, set(), None, patched=name.rpartition(".")[0])
        elif name == "setattr" and call.args and self._is_imported(call.args[0]):
            self._add(call, set(), None, patched=self._name(call.args[0]))
        elif len(self._calls) < _DEEPEST_CALL:
            self._follow(name, call.lineno, condition)

    def _follow(self, name: str, line: int, condition: set[str] | None) -> None:
        """The first call of a function shows all that a later one could."""
        found = self._sources.function(self._module, name)
        visit = (id(self._running), id(found and found[1]), condition is None)
        if found is None or visit in self._sources.visited:
            return
        self._sources.visited.add(visit)
        module, function = found
        parameters = {each.arg: None for each in ast.walk(function.args) if isinstance(each, ast.arg)}
        scope = _Scope(self._sources, self._running, module, (*self._calls, line), module.values.copy())
        scope._values.update(parameters)
        scope.read(function.body, condition)

    def _add(
        self, node: ast.stmt | ast.expr, names: set[str] | None, value: set[str] | None, patched: str = ""
    ) -> None:
        reads = None if names is None else value
        names = {ANY_VARIABLE} if names is None else names
        if reads is None:
            self._sources.unfixed |= names
        place = f"{self._module.shown}:{node.lineno}"
        self._running.effects.append(Effect((*self._calls, node.lineno), place, names, reads, patched))

    def _is_imported(self, node: ast.expr) -> bool:
        return self._is_imported(node.value) if isinstance(node, ast.Attribute) else self._root(node) != ""

    def _root(self, node: ast.expr) -> str:
        known = isinstance(node, ast.Name) and node.id not in self._values
        return self._module.imported.get(node.id, "") if known and isinstance(node, ast.Name) else ""

    def _name(self, node: ast.AST) -> str:
        """A plain name, or the full name of something imported. Empty for anything else."""
        if isinstance(node, ast.Name):
            return self._root(node) or node.id
        if isinstance(node, ast.Attribute) and self._is_imported(node.value):
            return f"{self._name(node.value)}.{node.attr}"
        return ""

    @staticmethod
    def _mentioned(node: ast.AST) -> set[str] | None:
        """The keys that an update of os.environ spells out."""
        keys = [key for each in ast.walk(node) if isinstance(each, ast.Dict) for key in each.keys]
        names = {getattr(key, "value", None) for key in keys}
        names |= {each.arg for each in ast.walk(node) if isinstance(each, ast.keyword)}
        return set(map(str, names)) if names and all(isinstance(name, str) for name in names) else None

    def _value(self, node: ast.AST) -> set[str] | None:
        if type(node).__name__ == "Index":  # Before Python 3.9.
            return self._value(node.value)  # type: ignore[attr-defined]
        if type(node).__name__ in ("Constant", "Str", "Num", "NameConstant"):
            literal = ast.literal_eval(node)
            return {literal} if isinstance(literal, str) else set()
        if isinstance(node, ast.Name) and node.id in self._values:
            return self._values[node.id]
        if _FIXED_NAME.fullmatch(self._name(node)):
            return set()
        if isinstance(node, ast.Attribute):
            return self._value(node.value) if _FIXED_ATTRIBUTE.fullmatch(node.attr) else None
        if not isinstance(node, _OPERATIONS):
            return None
        parts = [each for each in ast.iter_child_nodes(node) if each._fields]
        own = {node.arg} if isinstance(node, ast.keyword) and node.arg else set()
        value = _joined(own, *map(self._value, parts))
        return None if value is None or value & self._sources.unfixed else value


def _dotenv_names(caller: str) -> set[str] | None:
    """None if a value is made from other variables. A change to the file makes the start cold."""
    for path in filter(os.path.isfile, dotenv_files(caller)):
        with open(path, encoding="utf-8", errors="replace") as file:
            text = file.read()
        return None if "${" in text else set(re.findall(r"(\w+)['\"]?[ \t]*=", text))
    return set()


def _joined(*values: set[str] | None) -> set[str] | None:
    known = [value for value in values if value is not None]
    return set().union(*known) if len(known) == len(values) else None
