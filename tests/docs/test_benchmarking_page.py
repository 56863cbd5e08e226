"""The code and the commands of the manual's page on benchmarking run, and so does the README's code."""

import re
import shlex

import pytest
from manual import DOCS, code_blocks

from tanhexp_cuda.__main__ import main
from tanhexp_cuda.bench import timing

PAGE = (DOCS / "benchmarking.md").read_text()

pytestmark = pytest.mark.not_emulated


@pytest.fixture(autouse=True)
def _as_few_steps_as_possible(monkeypatch):
    wall_times = timing.wall_times
    monkeypatch.setattr(timing, "wall_times", lambda jobs, device, *_, **__: wall_times(jobs, device, 0))
    monkeypatch.setattr(timing, "keep_freed_memory", lambda: None)


@pytest.mark.filterwarnings("error:replace_activations")
def test_the_code_runs_and_gives_the_variants_that_the_page_lists(device, capsys):
    page = {"__name__": __name__}
    exec("\n".join(code_blocks("benchmarking.md")), page)
    listed = re.findall(r"^\| ([a-z ]+) \|", PAGE, re.MULTILINE)
    assert [row["variant"] for row in page["result"].rows if row["task"] == "training"] == listed
    printed = capsys.readouterr().out
    assert printed.count("| recomputing") == 2 and "failed" not in printed


def test_the_readme_trains_in_less_memory_than_relu(device):
    rows = []
    page = {"__name__": __name__, "print": lambda comparison: rows.extend(comparison.rows)}
    exec("\n".join(code_blocks("../README.md")[1:]), page)  # The first block is the bare formula.
    peaks = {row["variant"]: row["peak_bytes"] for row in rows if row["task"] == "training"}
    assert peaks["recomputing"] < 0.8 * peaks["as it is"]
    assert all(parameter.grad is not None for parameter in page["model"].parameters())


@pytest.mark.slow
@pytest.mark.parametrize("options", re.findall(r"^python -m tanhexp_cuda (bench .*)", PAGE, re.MULTILINE))
def test_the_commands_run(options, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert main([*shlex.split(options), "--compile-backend", "eager"]) == 0
    printed = capsys.readouterr().out
    assert "formula MiB" in printed and "Not timed" not in printed
