"""`python -m tanhexp_cuda bench`, and the clocks and meters under it. Time comes from a fake clock."""

import csv
import itertools
from types import SimpleNamespace

import pytest
import torch

from tanhexp_cuda import __main__ as command
from tanhexp_cuda import functional
from tanhexp_cuda._self_check import speed
from tanhexp_cuda.bench import contenders, timing
from tanhexp_cuda.bench.cases import OPS, Labelled

CPU = torch.device("cpu")


@pytest.fixture(autouse=True)
def _leave_malloc_alone(monkeypatch):
    monkeypatch.setattr(timing, "keep_freed_memory", lambda: None)


@pytest.fixture
def bench(device, tmp_path):
    """Runs the command, and returns the rows of its CSV file."""

    def run(options):
        path = tmp_path / "results.csv"
        shared = ["--device", device, "--form", "fixed", "--seconds", "0", "--csv", str(path)]
        assert command.main(["bench", *shared, *options.split()]) == 0
        return list(csv.DictReader(path.read_text().splitlines()))

    return run


def test_the_table_names_the_hardware_and_gives_each_peers_ratio(bench, capsys):
    rows = {row["contender"]: row for row in bench("--shape 100x60 --compile-backend eager")}
    assert list(rows) == ["ours", "floor", "formula", "compiled", "relu"]
    printed = capsys.readouterr().out
    assert rows["ours"]["hardware"] in printed
    header, _, line = ([cell.strip() for cell in x.split("|")] for x in printed.splitlines() if "|" in x)
    for peer in list(rows)[1:]:
        ratio = float(rows[peer]["microseconds"]) / float(rows["ours"]["microseconds"])
        assert float(line[header.index(peer)]) == pytest.approx(ratio, abs=0.006)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--op relu", "packed_gate"),
        ("--dtype half", "bfloat16"),
        ("--shape 4xx", "sizes like 256x64x56x56"),
        ("--seconds nan", "a number of 0 or more"),
        ("--threads many", "a number of 1 or more"),
        ("--compile-backend fast", "aot_eager"),
        ("--op gate --layout strided", "give a --shape"),
        ("--csv .", "cannot add results to"),
    ],
)
def test_a_bad_option_is_told_the_good_ones(bench, capsys, options, message):
    with pytest.raises(SystemExit) as stop:
        bench(options)
    assert stop.value.code and message in f"{stop.value.code} {capsys.readouterr().err.splitlines()[-1:]}"


def test_a_flat_shape_gets_the_forms_that_need_no_channels(device, capsys):
    assert command.main(["bench", "--device", device, "--shape", "50", "--seconds", "0", "--peers"]) == 0
    printed = capsys.readouterr().out
    assert "plain fixed 50" in printed and "plain learned 50" in printed


def test_a_case_that_runs_out_of_memory_is_reported(bench, capsys):
    huge, small = bench(f"--shape {2**58} 4x6 --peers")
    assert (huge["note"], huge["microseconds"]) == ("out of memory", "") and float(small["microseconds"]) > 0
    assert f"{2**58} {huge['dtype']} ours: out of memory" in capsys.readouterr().out
    with pytest.raises(SystemExit, match="nothing could be timed"):
        bench(f"--shape {2**58}")


@pytest.mark.parametrize(
    ("error", "note"),
    [(torch.OutOfMemoryError(), "out of memory"), (OSError("no\ncompiler"), "failed: OSError: no compiler")],
)
def test_a_peer_that_fails_leaves_the_others(bench, monkeypatch, capsys, error, note):
    def fail(x):
        raise error

    monkeypatch.setitem(contenders._NATIVE, "relu", (fail, None))
    rows = bench("--shape 4x6 --peers relu formula")
    assert {row["contender"]: row["note"] for row in rows} == {"ours": "", "relu": note, "formula": ""}
    assert f"relu: {note}" in capsys.readouterr().out


def test_a_subclass_reaches_the_ops_and_must_come_back(bench, monkeypatch):
    assert len(bench(f"--shape 8x32x3 --subclass --peers formula --op {' '.join(OPS)}")) == 2 * len(OPS)
    right, given = functional.tanhexp, []

    def dropping_the_type(x, *args, **kwargs):
        given.append(type(x))
        return right(x, *args, **kwargs).as_subclass(torch.Tensor)

    monkeypatch.setattr(functional, "tanhexp", dropping_the_type)
    with pytest.raises(SystemExit, match="the output is a Tensor, unlike the input"):
        bench("--shape 4x6 --subclass --peers")
    assert set(given) == {Labelled}


@pytest.mark.parametrize(
    ("durations", "running_share", "noisy"),
    [([2.0], 1, False), ([2, 2, 2, 2, 90], 1, False), ([1, 3, 2, 1, 3], 1, True), ([2.0], 0.5, True)],
    ids=["steady", "one outlier", "scattered", "steady on a shared core"],
)
def test_noise_is_noticed(monkeypatch, durations, running_share, noisy):
    clock, durations = SimpleNamespace(now=0.0), itertools.cycle(durations)
    clock.perf_counter, clock.thread_time = lambda: clock.now, lambda: clock.now * running_share
    monkeypatch.setattr(timing, "time", clock)

    def run():
        clock.now += next(durations)

    assert timing.wall_times({"job": timing.Job(run, calls=4)}, CPU, seconds=0) == {"job": (0.5, noisy)}


@pytest.mark.parametrize("noisy", [False, True])
def test_the_self_check_gives_no_ratio_of_noisy_timings(device, monkeypatch, capsys, noisy):
    def wall_times(jobs, *_):
        for ours, typed in zip(jobs["ours"].run(), jobs["formula"].run(), strict=True):
            torch.testing.assert_close(ours, typed, rtol=1e-4, atol=1e-4)
        return {"ours": timing.Timing(0.001), "formula": timing.Timing(0.2553, noisy)}

    monkeypatch.setitem(speed.SHAPES, device, (2, 3, 4, 4))
    monkeypatch.setattr(timing, "wall_times", wall_times)
    command._print_speed(torch.device(device))
    printed = capsys.readouterr().out
    assert (printed.count("255.3x"), "too noisy" in printed) == ((0, True) if noisy else (3, False))


def test_memory_is_counted_to_the_byte(device):
    def block(kibibytes):
        return torch.empty(1024 * kibibytes, dtype=torch.uint8, device=device)

    def first():
        kept, _ = block(2), block(3)
        return kept

    assert timing.memory_use(first, lambda _: block(1), torch.device(device)) == (2048, 5120)
    assert timing.memory_use(first, lambda _: block(7), torch.device(device)) == (2048, 9216)
