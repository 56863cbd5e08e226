"""The code and the commands of the manual's page on benchmarking run."""

import re
import shlex
from pathlib import Path

import pytest

from tanhexp_cuda.__main__ import main
from tanhexp_cuda.bench import timing

PAGE = (Path(__file__).parents[2] / "docs" / "benchmarking.md").read_text()

pytestmark = pytest.mark.not_emulated


@pytest.fixture(autouse=True)
def _as_few_steps_as_possible(monkeypatch):
    wall_times = timing.wall_times
    monkeypatch.setattr(timing, "wall_times", lambda jobs, device, *_, **__: wall_times(jobs, device, 0))
    monkeypatch.setattr(timing, "keep_freed_memory", lambda: None)


@pytest.mark.filterwarnings("error:replace_activations")
def test_the_code_runs_and_gives_the_variants_that_the_page_lists(device, capsys):
    page = {"__name__": __name__}
    exec("\n".join(re.findall(r"^```python\n(.*?)^```", PAGE, re.DOTALL | re.MULTILINE)), page)
    listed = re.findall(r"^\| ([a-z ]+) \|", PAGE, re.MULTILINE)
    assert [row["variant"] for row in page["result"].rows if row["task"] == "training"] == listed
    printed = capsys.readouterr().out
    assert printed.count("| recomputing") == 2 and "failed" not in printed


@pytest.mark.slow
@pytest.mark.parametrize("options", re.findall(r"^python -m tanhexp_cuda (bench .*)", PAGE, re.MULTILINE))
def test_the_commands_run(options, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert main([*shlex.split(options), "--compile-backend", "eager"]) == 0
    printed = capsys.readouterr().out
    assert "formula MiB" in printed and "Not timed" not in printed
