"""The pytest plugin for `--emulate-cuda`."""

import emulated_build
import pytest

# These test the builder, or a program of their own.
_FILES_WITH_NO_KERNEL = ("tests/build/test_build*", "tests/build/test_packaging.py", "test_emulation.py")


def pytest_addoption(parser):
    parser.addoption(
        "--emulate-cuda",
        action="store_true",
        help="send CPU tensors through the emulated CUDA kernels, and deselect the tests that reach none",
    )


def pytest_configure(config):
    config.addinivalue_line("markers", "not_emulated: reaches no kernel, or tests the CPU's alone")
    config.addinivalue_line("markers", "only_emulated: runs only under --emulate-cuda")
    if config.getoption("emulate_cuda"):
        emulated_build.install()
        import tanhexp_cuda  # noqa: F401  A failed build ends the run here, before any worker starts.


def _suits_emulation(item):
    parameters = item.callspec.params if hasattr(item, "callspec") else {}
    return not (
        item.get_closest_marker("not_emulated")
        or any(map(item.path.match, _FILES_WITH_NO_KERNEL))
        or {"cuda", "without_kernels"} & set(item.fixturenames)
        or parameters.get("device") == "cuda"
        or parameters.get("path") == "reference"
    )


def pytest_collection_modifyitems(config, items):
    def is_selected(item):
        if emulated_build.is_installed():
            return _suits_emulation(item)
        return not item.get_closest_marker("only_emulated")

    config.hook.pytest_deselected(items=[item for item in items if not is_selected(item)])
    items[:] = filter(is_selected, items)


@pytest.fixture(autouse=True)
def _count_launches(request):
    before = emulated_build.launches() if emulated_build.is_installed() else None
    yield
    if before is not None:
        request.node.user_properties.append(("emulated launches", emulated_build.launches() - before))


def pytest_terminal_summary(terminalreporter):
    if emulated_build.is_installed():
        teardowns = [report for report in terminalreporter.getreports("") if report.when == "teardown"]
        counts = [dict(report.user_properties).get("emulated launches", 0) for report in teardowns]
        terminalreporter.write_line(
            f"{sum(map(bool, counts))} of {len(counts)} tests launched {sum(counts)} emulated CUDA kernels, "
            "not counting those in subprocesses"
        )
