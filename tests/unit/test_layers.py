import ast
import re
from pathlib import Path

import proxy

# Each row imports only from the rows above it.
ROWS = [
    "records paths text concurrency",
    "errors",
    "config scheduler",
    "process",
    "llama",
    "gpu",
    "catalog",
    "kv",
    "observe",
    "backends",
    "api",
    "app",
    "tools",
    "cli",
    "__main__ __init__",
]
RANK = {name: rank for rank, row in enumerate(ROWS) for name in row.split()}
ROOT = Path(proxy.__file__).parent


def imports(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{path}: a relative import"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_imports_go_one_way():
    for path in ROOT.rglob("*.py"):
        own = path.relative_to(ROOT).parts[0].removesuffix(".py")
        for name in imports(path):
            package, other, *_ = [*name.split("."), ""]
            if package == "proxy" and other != own:
                assert RANK[other] < RANK[own], f"{path} imports {name}"


def test_the_scheduler_is_pure():
    allowed = ("math", "collections", "dataclasses", "enum", "heapq", "itertools", "typing")
    allowed += ("proxy.records", "proxy.text", "proxy.scheduler")
    for path in (ROOT / "scheduler").glob("*.py"):
        assert [name for name in imports(path) if not name.startswith(allowed)] == [], path


def test_only_the_dispatcher_drives_the_scheduler_and_nothing_reads_its_state():
    for path in ROOT.rglob("*.py"):
        allowed = {"view", "specs", "events"}
        if path == ROOT / "backends/dispatcher.py":
            allowed |= {"core", "commands"}
        used = {n.split(".")[2] for n in imports(path) if n.startswith("proxy.scheduler.")}
        assert path.parent.name == "scheduler" or used <= allowed, path


def test_no_module_reaches_into_another_objects_private_attributes():
    for path in ROOT.rglob("*.py"):
        tree = ast.parse(path.read_text())
        attributes = [node for node in ast.walk(tree) if isinstance(node, ast.Attribute)]
        own = {a.attr for a in attributes if isinstance(a.value, ast.Name) and a.value.id == "self"}
        definitions = ast.FunctionDef | ast.AsyncFunctionDef
        own |= {node.name for node in ast.walk(tree) if isinstance(node, definitions)}
        foreign = {a.attr for a in attributes if re.match(r"_[a-z]", a.attr)} - own
        assert foreign <= {"_replace", "_asdict", "_fields", "_exit"}, path


def test_only_the_commands_read_the_environment():
    for path in ROOT.rglob("*.py"):
        attributes = (
            n for n in ast.walk(ast.parse(path.read_text())) if isinstance(n, ast.Attribute)
        )
        used = {node.attr for node in attributes} & {"environ", "getenv"}
        assert path.parent.name == "cli" or not used, path


def test_every_class_has_a_docstring():
    for path in ROOT.rglob("*.py"):
        classes = (n for n in ast.walk(ast.parse(path.read_text())) if isinstance(n, ast.ClassDef))
        assert [node.name for node in classes if not ast.get_docstring(node)] == [], path
