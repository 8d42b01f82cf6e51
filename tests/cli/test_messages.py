"""Every option that a message recommends exists in each subcommand that can print the message."""

import ast
import re
from pathlib import Path

import pytest

import pca_xp

PACKAGE = Path(pca_xp.__file__).parent
OPTION_PATTERN = r"(?<![\w\]-])(?:--[a-z][a-z-]+|-[a-z](?=[ .,]))"
# These messages name the other subcommand that they refer to.
QUALIFIED_PATTERN = r"'pca-xp transform --rotate|'fit -o'"


def parse_modules():
    """Return the definitions of each top-level name, in the packages that know of the options."""
    definitions = {}
    for path in [*PACKAGE.glob("_cli/**/*.py"), *PACKAGE.glob("_bench/*.py")]:
        for node in ast.parse(path.read_text("utf-8")).body:
            targets = ast.walk(node.targets[0]) if isinstance(node, ast.Assign) else [node]
            for name in (getattr(t, "name", getattr(t, "id", None)) for t in targets):
                definitions.setdefault(name, []).append(node)
    return definitions


def list_reachable_strings(function_name):
    """Return the strings, except docstrings, of every definition that a function refers to."""
    definitions, pending, visited, strings = parse_modules(), [function_name], set(), []
    while pending:
        visited.add(name := pending.pop())
        nodes = [node for definition in definitions[name] for node in ast.walk(definition)]
        docstrings = {node.value for node in nodes if isinstance(node, ast.Expr)}
        constants = (n.value for n in nodes if isinstance(n, ast.Constant) and n not in docstrings)
        strings += (value for value in constants if isinstance(value, str))
        names = {getattr(node, "id", getattr(node, "attr", None)) for node in nodes} - {None}
        pending += names & definitions.keys() - visited
    return strings


@pytest.mark.parametrize("subcommand", ["fit", "transform", "bench", "demo"])
def test_recommended_options_exist(run_command, subcommand):
    text = re.sub(QUALIFIED_PATTERN, "", "\n".join(list_reachable_strings(f"run_{subcommand}")))
    recommended = set(re.findall(OPTION_PATTERN, text))
    usage = run_command(f"{subcommand} --help").partition("\n\n")[0]
    assert recommended <= set(re.findall(r"-[a-z-]+", usage))
    assert ("--drop-missing" in recommended) == (subcommand != "demo")
    assert ("--missing" in recommended) == (subcommand == "fit")
