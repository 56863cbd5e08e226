"""The instruction counter, and the budgets that it holds the CUDA kernels to."""

import pytest
import torch
import torchvision

from benchmarks.instructions import budgets
from benchmarks.instructions.__main__ import main
from benchmarks.instructions.machine_code import parse
from benchmarks.instructions.plans import Launch, Norm, resnet50_norms

pytestmark = pytest.mark.not_emulated

SIGNATURE = "void tanhexp::cuda::planes_kernel<ns::Pass<ns::Inner<1> >, WideFormat<float> >(Pass, Plan)"
CODE = [
    *("S2R R0, SR_TID.X", "@P0 BRA 0x50", "LDG.E R1, [R2]", "MUFU.RSQ R1, R1", "STS [R0], R1"),
    *("BAR.SYNC 0x0", "LDS R1, [R0]"),
    # The body's loop.
    *(
        "@P1 LDG.E.128 R4, [R2]",
        "@P1 LDG.E.64 R8, [R2]",
        "FMUL R4, R4, R1",
        "STG.E.64 [R2], R4",
        "@P0 BRA 0x70",
    ),
    # The edges' set-up and loop.
    *("MOV R2, R3", "LDG.E.U16 R4, [R2]", "@P0 BRA 0xd0"),
    # The sums.
    *("MOV R2, R3", "SHFL.DOWN R5, R4", "FADD R4, R4, R5", "@P0 BRA 0x100", "STG.E [R2], R4", "EXIT"),
]


def small_kernel(stack_bytes=0):
    lines = "".join(
        f"    /*{16 * i:04x}*/   {text} ;  /* 0x0123456789abcdef */\n" for i, text in enumerate(CODE)
    )
    resources = f" Function {SIGNATURE}:\n  REG:81 STACK:{stack_bytes} SHARED:0"
    (kernel,) = parse(f"code for sm_90\n  Function : {SIGNATURE}\n{lines}", resources)
    return kernel


def test_the_parts_of_a_kernel():
    kernel = small_kernel()
    assert (kernel.kind, kernel.pass_name, kernel.resident_blocks) == ("planes", "Pass<Inner<1>>", 2)
    assert [(loop.start, loop.per_byte) for loop in kernel.walks] == [(7, 5 / 32), (13, 1)]
    assert (kernel.loader, kernel.adding) == (3, (1, 3))


def test_a_launch_counts_each_part_for_the_warps_that_run_it():
    work = {"blocks": 2, "loading_warps": 2, "rounds": [20, 4], "full_rounds": [15, 1], "additions": 80}
    launch = Launch(small_kernel(), [1, 1, 1], bytes_moved=1000, stores=1, **work)
    assert launch.set_up == 32 * (16 * (4 + 1) + 2 * 3)
    assert launch.instructions == launch.set_up + 32 * ((20 * 2 + 15 * 3) + (4 + 1) + (16 + 80 * 3))
    faults = budgets.step_over_budget([launch], 256, "contiguous")
    assert "takes 13.82 for each byte" in faults[0] and "set-up is 19.9%" in faults[1]


def test_a_spill_is_a_fault():
    assert budgets.spills([small_kernel(), small_kernel(stack_bytes=8)]) == [
        "planes_kernel<Pass<Inner<1>>, WideFormat<float>> spills 8 bytes"
    ]


def test_the_norms_are_those_of_torchvisions_resnet50():
    seen = []
    with torch.device("meta"):
        model = torchvision.models.resnet50().eval()
        for name, module in model.named_modules():
            if name.rpartition(".")[2].startswith("bn"):
                module.register_forward_hook(
                    lambda _, __, y, name=name: seen.append(Norm(*y.shape[1:3], name.endswith("bn3")))
                )
        model(torch.empty(1, 3, 224, 224))
    assert sorted(seen) == sorted(resnet50_norms().elements())


@pytest.mark.slow
@pytest.mark.skipif(torch.version.cuda is None, reason="needs the nvcc of a CUDA build of torch")
def test_the_kernels_keep_their_budgets(capsys):
    """The command exits if a count is over its budget."""
    main(["--each-launch"])
    rows = [[cell.strip() for cell in line.split("|")[1:-1]] for line in capsys.readouterr().out.splitlines()]
    loops = {row[0]: row[1:3] for row in rows if len(row) == 6}
    launches = [row for row in rows if row[:1] in (["256x64x112x112"], ["256x2048x7x7"])]
    assert len(launches) == 16
    for _, _, name, kernel, _, _, per_byte in launches:
        # A launch with no work would be within any budget.
        assert float(per_byte) >= float(loops[name][kernel == "columns"]) > 1
