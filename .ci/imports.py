"""Fails if Rust files import each other in a circle, or if a crate's modules do.

A name is followed through re-exports to the file that defines it. Tests may import anything.
"""

import re
import sys
from collections.abc import Iterator
from graphlib import CycleError, TopologicalSorter
from pathlib import Path

Module = tuple[str, ...]

COMMENT_OR_TEXT = re.compile(r"""//[^\n]*|'"'|r#".*?"#|"(?:[^"\\]|\\.)*\"""", re.DOTALL)
FIRST_TEST = re.compile(r"^#\[(?:test\]|cfg\(test\)\]\s*mod \w+ \{)", re.MULTILINE)
USE = re.compile(r"(pub(?:\([^)]*\))? )?\buse ([^;]+);")
VISIBILITY = re.compile(r"pub\([^)]*\)")
INLINE_PATH = re.compile(r"\b(?:crate|super)(?:::\w+)+")


def paths_in(tree: str) -> Iterator[tuple[Module, str]]:
    """Each path of a `use` tree, with the name that it is imported under."""
    prefixes: list[Module] = [()]
    path: Module = ()
    alias = None
    for token in re.findall(r"\bas \w+|\w+|[{},*]", tree + ","):
        if token == "{":
            prefixes.append(prefixes[-1] + path)
            path = ()
        elif token in "},":
            if path:
                whole = prefixes[-1] + (() if path == ("self",) else path)
                yield whole, alias or whole[-1]
            path, alias = (), None
            if token == "}":
                prefixes.pop()
        elif token.startswith("as "):
            alias = token.removeprefix("as ")
        else:
            path += (token,)


class Crate:
    def __init__(self, source: Path) -> None:
        self.code: dict[Module, str] = {}
        for file in source.rglob("*.rs"):
            parts = file.relative_to(source).with_suffix("").parts
            module = parts[:-1] if parts[-1] in ("mod", "lib") else parts
            if module != ("main",) and not any(part.endswith("tests") for part in module):
                code = COMMENT_OR_TEXT.sub("", file.read_text())
                self.code[module] = FIRST_TEST.split(code)[0]

    def resolve(self, module: Module, path: Module) -> Module | None:
        """The module that defines what `path` names in `module`, unless another crate does."""
        for position, name in enumerate(path):
            if name == "crate":
                module = ()
            elif name == "super":
                module = module[:-1]
            elif (*module, name) in self.code:
                module = (*module, name)
            elif position == 0 and name != "self":
                return None
            elif name != "self":
                return self.follow(module, name)
        return module

    def follow(self, module: Module, name: str) -> Module | None:
        for _, tree in USE.findall(self.code[module]):
            for path, imported_as in paths_in(tree):
                if imported_as == name:
                    return self.resolve(module, path)
        return module

    def imports(self, module: Module) -> set[Module]:
        """The other files that `module` uses. What it only re-exports does not count."""
        code = self.code[module]
        body = VISIBILITY.sub("", USE.sub("", code))
        paths = [tuple(path.split("::")) for path in INLINE_PATH.findall(body)]
        # A parent names its children without importing them.
        paths += [tuple(path.split("::")) for path in re.findall(r"(?<![:\w])\w+(?:::\w+)+", body)]
        for is_public, tree in USE.findall(code):
            for path, name in paths_in(tree):
                if not is_public or re.search(rf"\b{re.escape(name)}\b", body):
                    paths.append(path)
        found = (self.resolve(module, path) for path in paths)
        return {other for other in found if other is not None and other != module}


def report_cycle(source: Path, graph: dict[Module, set[Module]]) -> bool:
    try:
        TopologicalSorter(graph).prepare()
    except CycleError as error:
        names = ["::".join(module) or "lib" for module in reversed(error.args[1])]
        print(f"{source}: {' imports '.join(names)}; move what they share to a file of its own")
        return True
    return False


def has_cycle(source: Path) -> bool:
    crate = Crate(source)
    by_file = {module: crate.imports(module) for module in crate.code}
    by_top_module: dict[Module, set[Module]] = {}
    for module, imports in by_file.items():
        others = {other[:1] for other in imports} - {module[:1]}
        by_top_module.setdefault(module[:1], set()).update(others)
    return report_cycle(source, by_file) or report_cycle(source, by_top_module)


if __name__ == "__main__":
    sources = [Path("src"), *sorted(Path("crates").glob("*/src"))]
    failures = [source for source in sources if has_cycle(source)]
    sys.exit(1 if failures else 0)
