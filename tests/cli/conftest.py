import shlex
import sys
from pathlib import Path

import pytest

from pca_xp._cli import main
from pca_xp._cli.reading import read_table
from pca_xp._cli.reading.options import ReadOptions
from tests.support.libraries import open_library


def read_files():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


@pytest.fixture
def read_text(tmp_path):
    """A function that returns the `Table` of a text, given the fields of `ReadOptions`."""

    def read_text(text, **options):
        (path := tmp_path / "in.csv").write_bytes(text.encode(errors="surrogateescape"))
        return read_table(path, ReadOptions(**options))

    return read_text


@pytest.fixture
def configure_jax(request):
    if "jax" not in sys.modules and "jax" not in request.node.name:
        yield
        return
    open_library("jax")  # JAX reads JAX_ENABLE_X64 only on import
    # XLA's optimizations would take much of the time on these small arrays.
    sys.modules["jax"].config.update("jax_disable_most_optimizations", True)
    yield
    sys.modules["jax"].config.update("jax_disable_most_optimizations", False)


@pytest.fixture
def run_command(tmp_path, monkeypatch, capsys, configure_jax):
    """Run the command in an empty directory. Return stdout, or stderr if it should fail."""
    monkeypatch.chdir(tmp_path)

    def run_command(command_line, text=None, *, should_fail=False):
        if text is not None:
            Path("in.csv").write_bytes(text if isinstance(text, bytes) else text.encode())
        original_files = read_files()
        try:
            exit_status = main(shlex.split(command_line))
        except SystemExit as error:
            exit_status = error.code
        output, error_output = capsys.readouterr()
        assert bool(exit_status) == should_fail, error_output
        if should_fail:
            assert error_output.count("\n") == 1
            assert read_files() == original_files
        return error_output if should_fail else output

    return run_command
