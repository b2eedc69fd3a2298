import ast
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
