"""Each benchmark command runs on tiny input, and none times a wrong result. No test judges speed."""

import math
from pathlib import Path

import pandas as pd
import pytest
import torch

import tanhexp_cuda
from benchmarks import calls, family, kernels, report, sweep, uses
from tanhexp_cuda import functional
from tanhexp_cuda.bench import check, timing
from tanhexp_cuda.bench.cases import FORMS, LAYOUTS, OPS, USES, Case, make_tensors

FUNCTIONS = {"plain": "tanhexp", "packed_gate": "tanhexp_glu", "batch_norm_add": "batch_norm_tanhexp"}


@pytest.fixture(autouse=True)
def _leave_malloc_alone(monkeypatch):
    monkeypatch.setattr(timing, "keep_freed_memory", lambda: None)


@pytest.fixture
def run(device, tmp_path):
    """Runs a timing command, and returns the rows of its CSV file."""

    def run(command, options):
        path = tmp_path / "results.csv"
        command.main([*options.split(), "--device", device, "--seconds", "0", "--csv", str(path)])
        return pd.read_csv(path)

    return run


@pytest.fixture
def compile_without_inductor(monkeypatch):
    compile = torch.compile
    monkeypatch.setattr(
        torch, "compile", lambda *args, **kwargs: compile(*args, backend="aot_eager", **kwargs)
    )


def spoil(monkeypatch, op, change):
    """Passes the result of the op's public function through `change`."""
    right = getattr(functional, FUNCTIONS[op])
    monkeypatch.setattr(functional, FUNCTIONS[op], lambda *args, **kwargs: change(right(*args, **kwargs)))


def with_last_element(value):
    def change(tensor):
        tensor = tensor.clone()
        tensor[(-1,) * tensor.ndim] += value
        return tensor

    return change


def test_kernels_times_each_contender_and_phase(run, tmp_path, capsys, compile_without_inductor):
    rows = run(kernels, f"--shape 100x6x3x3 --form per_channel --dtype float32 --plot {tmp_path}/plot.png")
    contenders = {"ours", "floor", "formula", "compiled", "relu", "gelu", "silu", "mish", "prelu"}
    assert rows.groupby("phase").contender.agg(set).to_dict() == dict.fromkeys(
        ["forward", "backward", "both"], contenders
    )
    assert set(rows.torch) == {torch.__version__} and rows.hardware.notna().all()
    assert (tmp_path / "plot.png").stat().st_size > 0

    both = rows[rows.phase == "both"].set_index("contender")
    nbytes = 100 * 6 * 3 * 3 * 4
    assert both.gb_per_s.ours == pytest.approx(5 * nbytes / both.microseconds.ours / 1e3, abs=1e-3, rel=1e-3)
    assert nbytes <= both.peak_bytes.floor < 2 * nbytes < both.peak_bytes.formula

    printed = capsys.readouterr().out
    report.main([str(tmp_path / "results.csv")])
    assert "plain per_channel 100x6x3x3 float32" in printed
    assert capsys.readouterr().out == printed


def test_the_profile_names_our_kernels(run, capsys):
    rows = run(kernels, "--shape 64x32x9x9 --op batch_norm --form fixed --peers floor --profile")
    ours = rows[(rows.clock == "profiler") & rows.contender.str.contains("tanhexp")]
    assert set(ours.phase) == {"forward", "backward"} and ours.microseconds.max() > 0
    assert "passes |" in capsys.readouterr().out


def test_every_op_runs_beside_its_peers(run):
    options = (
        "--shape 100x6x3x3 --form learned --layout channels_last --phases both --peers floor prelu tenth"
    )
    rows = run(kernels, f"{options} --groups 3 --op {' '.join(OPS)}")
    assert rows.groupby("op").size().to_dict() == dict.fromkeys(OPS, 4)


@pytest.mark.parametrize(("shape", "peers"), [("2x128x5x5", []), ("100x128", ["tenth"])])
def test_a_tenth_of_a_group_norm_keeps_its_channels(run, shape, peers):
    rows = run(kernels, f"--shape {shape} --op group_norm --form fixed --phases both --peers tenth")
    assert list(rows.contender) == ["ours", *peers]


def test_contenders_do_not_share_running_statistics(run, compile_without_inductor):
    rows = run(
        kernels, "--shape 900x6 --op batch_norm --form fixed --phases backward --peers formula compiled"
    )
    assert list(rows.contender) == ["ours", "formula", "compiled"]


def test_compiled_cases_are_compared_with_compiled_code(run, compile_without_inductor):
    rows = run(kernels, "--shape 4x6 --form fixed --compiled --module --inference")
    assert set(zip(rows.contender, rows.phase, strict=True)) == {
        (name, "inference") for name in ("ours", "compiled", "floor")
    }


@pytest.mark.parametrize("op", FUNCTIONS)
@pytest.mark.parametrize("error", [1.0, math.nan])
def test_one_wrong_value_stops_the_benchmark(run, monkeypatch, tmp_path, op, error):
    spoil(monkeypatch, op, with_last_element(error))
    with pytest.raises(SystemExit, match="the output is wrong in 1 of 120 elements"):
        run(kernels, f"--shape 20x6 --op {op} --dtype bfloat16 --peers")
    assert pd.read_csv(tmp_path / "results.csv").empty


def test_a_wrong_gradient_stops_the_benchmark(run, monkeypatch):
    spoil(monkeypatch, "plain", lambda y: y + 0.01 * (y - y.detach()))
    with pytest.raises(SystemExit, match="the gradient of x is wrong"):
        run(kernels, "--shape 20x6 --dtype float32 --peers")


def test_a_wrong_parameter_gradient_is_caught(device):
    case = Case("plain", "per_channel", (20, 6), "float32")
    tensors = make_tensors(case, torch.device(device))
    hook = tensors["a"].register_hook(with_last_element(0.1))
    with pytest.raises(check.WrongResult, match="the gradient of a is wrong in 1 of 6"):
        check.check(case, tensors)
    hook.remove()
    check.check(case, tensors)


def test_keep_going_skips_a_wrong_case_and_still_fails(run, monkeypatch, tmp_path):
    spoil(monkeypatch, "plain", with_last_element(1.0))
    with pytest.raises(SystemExit, match="1 of 2 cases failed"):
        run(kernels, "--shape 20x6 --op plain gate --form fixed --keep-going --peers")
    assert set(pd.read_csv(tmp_path / "results.csv").op) == {"gate"}


@pytest.mark.parametrize("op", OPS)
@pytest.mark.parametrize("shape", [(11, 5, 3), (3, 11, 5), (3, 5, 11)])
def test_checking_in_pieces_accepts_right_results(device, monkeypatch, op, shape):
    monkeypatch.setattr(check, "_PIECE", 70)
    for form in FORMS:
        case = Case(op, form, shape, "float64", groups=shape[1])
        check.check(case, make_tensors(case, torch.device(device)))


def test_checking_in_pieces_keeps_a_norm_s_groups_whole(device, monkeypatch):
    monkeypatch.setattr(check, "_PIECE", 70)
    case = Case("group_norm_add", "per_channel", (2, 12, 7), "float64", groups=4)
    check.check(case, make_tensors(case, torch.device(device)))


@pytest.mark.parametrize("use", USES[2:])
@pytest.mark.parametrize("shape", [(11, 5, 3), (3, 11, 5)])
def test_checking_other_uses_in_pieces_accepts_right_results(device, monkeypatch, use, shape):
    monkeypatch.setattr(check, "_PIECE", 70)
    for op in ("bias", "gate"):
        case = Case(op, "per_channel", shape, "float64", use=use)
        check.check(case, make_tensors(case, torch.device(device)))


def test_layouts_differ():
    xs = [make_tensors(Case("plain", "fixed", (2, 3, 4, 5), "float32", name), "cpu")["x"] for name in LAYOUTS]
    assert len({(x.stride(), x.data_ptr() % 16) for x in xs}) == len(LAYOUTS)
    assert xs[LAYOUTS.index("channels_last")].is_contiguous(memory_format=torch.channels_last)


def test_an_impossible_case_is_refused(run, capsys):
    with pytest.raises(SystemExit):
        run(kernels, "--shape 4x6 --layout channels_last")
    assert "channels_last needs 3 or more dimensions" in capsys.readouterr().err


def test_another_file_is_not_overwritten(run, tmp_path):
    (tmp_path / "results.csv").write_text("name,age\n")
    with pytest.raises(SystemExit, match="something other than this benchmark's results"):
        run(kernels, "--shape 4x6")
    assert (tmp_path / "results.csv").read_text() == "name,age\n"


def test_resuming_times_only_what_is_missing(run, capsys):
    first = run(kernels, "--shape 4x6 --form fixed --peers --phases both")
    capsys.readouterr()
    rows = run(kernels, "--shape 4x6 --form fixed learned --peers --phases both --resume")
    assert list(rows.form) == ["fixed", "learned"] and rows.microseconds[0] == first.microseconds[0]
    assert capsys.readouterr().out.count("4x6") == 2


@pytest.mark.parametrize(
    "path", sorted(Path(__file__).parents[2].glob("docs/performance/*.csv")), ids=lambda p: p.name
)
def test_the_published_timings_can_be_reported(path, capsys):
    report.main([str(path)])
    assert pd.read_csv(path).hardware[0] in capsys.readouterr().out


def test_a_promoted_formula_is_marked(run, capsys):
    run(kernels, "--shape 4x6 --form fixed per_channel --dtype bfloat16 float32 --peers formula")
    marked = [line for line in capsys.readouterr().out.splitlines() if "†" in line]
    assert len(marked) == 2 and "per_channel 4x6 bfloat16" in marked[0] and "promote" in marked[1]


def test_uses_times_every_use_beside_the_formula(run):
    rows = run(uses, "--shape 3x32x5x5")
    assert set(rows.use) == set(USES) and set(rows.contender) == {"ours", "formula"}
    assert set(rows[rows.use == "second"].op) >= {"plain", "bias", "gate", "batch_norm"}
    assert (rows.groupby(["op", "use"]).size() == 4).all() and (rows.peak_bytes > 0).all()


@pytest.mark.parametrize("use", USES[1:])
def test_no_use_is_timed_with_a_wrong_result(run, monkeypatch, use):
    spoil(monkeypatch, "plain", lambda y: y + 0.01 * y**3)
    with pytest.raises(SystemExit, match=f"plain fixed 3x32x5 float32 use={use}: .* is wrong"):
        run(uses, f"--shape 3x32x5 --use {use}")


def test_no_kernels_means_none_and_only_for_that_case(run, monkeypatch, device):
    backends = []
    spoil(monkeypatch, "plain", lambda y: backends.append(tanhexp_cuda.backend(device)) or y)
    run(kernels, "--shape 4x6 --form fixed --use no_kernels")
    assert set(backends) == {"reference"} != {tanhexp_cuda.backend(device)}


def test_calls(run, capsys):
    rows = run(calls, "--peers mish")
    assert set(rows.clock) == {"wall"} and set(rows.module) == {False, True}
    assert "cost over Mish or PReLU" in capsys.readouterr().out


def test_sweep(run, tmp_path, capsys):
    options = "--count 10 --max-elements 2e4 --compiled-share 0 --use first --peers floor formula"
    rows = run(sweep, f"{options} --plot {tmp_path}/plot.png")
    assert rows.case.nunique() == 10 and rows.elements.max() <= 2e4
    ratios = rows.pivot(index="case", columns="contender", values="microseconds").eval("formula / ours")
    summary = next(line for line in capsys.readouterr().out.splitlines() if "over the formula" in line)
    assert [float(cell) for cell in summary.split("|")[2:5]] == pytest.approx(
        [10, ratios.median(), ratios.min()], abs=0.006
    )


def test_a_seed_fixes_the_sweep_and_it_covers_every_option(capsys):
    def listed(seed):
        sweep.main(["--list", "--count", "400", "--max-elements", "1e9", "--seed", str(seed)])
        return capsys.readouterr().out

    assert listed(1) == listed(1) != listed(2)
    flags = {
        "module",
        "compiled",
        "inference",
        "inplace",
        "subclass",
        "saturated",
        "left_tail",
        "gradient=stride_0",
    }
    flags |= {f"use={use}" for use in USES[1:]}
    assert {*OPS, *FORMS, *LAYOUTS[1:], *flags} <= set(listed(1).split())


def test_family(tmp_path):
    family.main(["--plot", str(tmp_path / "family.png")])
    assert (tmp_path / "family.png").read_bytes().startswith(b"\x89PNG")
