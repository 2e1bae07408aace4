"""Only threats/ may tell one norm from another by its name."""

import ast
from pathlib import Path

import pytest

import margrave
from margrave.threats.kind import KINDS

SOURCE = Path(margrave.__file__).parent


def lines_that_test_a_name(text):
    names = set(KINDS.names())

    def named(*nodes):
        for node in nodes:
            if isinstance(node, ast.Tuple | ast.List | ast.Set) and named(*node.elts):
                return True
        return any(isinstance(node, ast.Constant) and node.value in names for node in nodes)

    def tests_a_name(node):
        match node:
            case ast.Compare():
                return named(node.left, *node.comparators)
            case ast.Dict():
                return named(*node.keys)
            case ast.MatchValue():
                return named(node.value)
            case ast.Subscript():
                return named(node.slice) or getattr(node.slice, "attr", None) == "norm"
            case ast.Call(func=ast.Name(id="dict")):
                return any(each.arg in names for each in node.keywords)
            case ast.Call(func=ast.Attribute(value=ast.Attribute(attr="norm"), attr=method)):
                return hasattr(str, method)
        return False

    return [node.lineno for node in ast.walk(ast.parse(text)) if tests_a_name(node)]


@pytest.mark.parametrize(
    "text",
    [
        'threat.norm == "l2"',
        'name not in ("l1", "linf")',
        'NEAR = {"l2": 0.5}',
        "NEAR = dict(linf=1)",
        "NEAR[threat.norm]",
        'threat.norm.endswith("inf")',
        'match name:\n    case "linf": pass',
    ],
)
def test_the_scan_sees(text):
    assert lines_that_test_a_name(text)


def test_no_code_outside_threats_compares_the_name_of_a_norm():
    files = [path for path in SOURCE.rglob("*.py") if path.parent != SOURCE / "threats"]
    found = {path: lines_that_test_a_name(path.read_text("utf-8")) for path in files}
    assert len(files) > 100 and not {path: lines for path, lines in found.items() if lines}
