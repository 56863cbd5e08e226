"""The suite's report, in Markdown: what became of each step, and each timing's command and tables."""

import re
from collections import Counter

import pandas as pd

from benchmarks.suite.runner import FAILED, PASSED, TOO_LARGE, Folder
from benchmarks.suite.steps import SELF_CHECK, STEPS, Step

_LINES_OF_A_FAILURE = 30


def markdown(folder: Folder) -> str:
    steps = [step for step in STEPS if folder.record(step)]
    overview = pd.DataFrame(
        [(step.name, _status(folder, step), folder.record(step).get("seconds")) for step in steps],
        columns=["step", "result", "seconds"],
    )
    parts = [f"# Results on {folder.state['settings']['device']}"]
    if folder.state["settings"]["tiny"]:
        parts.append("**A rehearsal at tiny sizes: the timings mean nothing.**")
    parts.append(overview.to_markdown(index=False))
    for step in steps:
        if body := _section(folder, step):
            heading = f"## {step.name}: {_status(folder, step)}".removesuffix(f": {PASSED}")
            parts += [heading, f"`{folder.record(step)['command']}`", *body]
    return "\n\n".join(parts) + "\n"


def _status(folder: Folder, step: Step) -> str:
    remarks = [folder.record(step)["status"]]
    # A note such as "out of memory" stands in for a row's time.
    notes = Counter(row["note"].partition(":")[0] for row in folder.rows(step) if row.get("note"))
    remarks += [f"{count} {note}" for note, count in notes.items()]
    if folder.is_stale(step):
        remarks.append("on other code")
    return ", ".join(remarks)


def _section(folder: Folder, step: Step) -> list[str]:
    lines = folder.output(step, "log").read_text(errors="replace").splitlines()
    if step is SELF_CHECK:
        lines = [line for line in lines if not line.startswith("binary:")]
    elif folder.record(step)["status"] in (FAILED, TOO_LARGE):
        lines = lines[-_LINES_OF_A_FAILURE:]
    else:
        lines = [line for line in lines if any(re.search(pattern, line) for pattern in step.must_print)]
    parts = ["\n".join(["```", *lines, "```"])] if lines else []
    if folder.rows(step):
        from benchmarks import report  # It imports the package, which only the build step may compile.

        parts.append(report.markdown(pd.read_csv(folder.output(step, "csv"))))
    if folder.output(step, "png").exists():
        parts.append(f"![{step.name}]({folder.output(step, 'png').name})")
    return parts
