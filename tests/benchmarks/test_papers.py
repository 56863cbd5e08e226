"""The papers' experiments, for a few steps each, on files made here in the real formats."""

import gzip
import io
import json
import shutil
import tarfile
import zipfile
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from scipy import stats
from torch import nn
from torchvision.ops import Permute

import tanhexp_cuda
from benchmarks.papers import anomalies, results, runner, switching, switching_report, variants
from benchmarks.papers.activations import ACTIVATIONS
from benchmarks.papers.files import DataError, data_file
from benchmarks.papers.image_files import IMAGE_SETS
from benchmarks.papers.images import ShiftAndFlip
from benchmarks.papers.networks import two_hidden_layers
from benchmarks.papers.tabular import TABLES, TableTask
from benchmarks.papers.task import FOLDS, PADDING, Examples, Run, Split
from benchmarks.papers.training import Recipe, Training, adam
from benchmarks.papers.variances import layer_variances

CPU = torch.device("cpu")
IMAGES = 20
EXPERIMENTS = [(paper, e) for paper in (variants.PAPER, switching.PAPER) for e in paper.experiments]


def write_images(folder, random):
    for name in ("mnist", "fashion-mnist"):
        pixels, labels = random.bytes(IMAGES * 28 * 28), bytes(i % 10 for i in range(IMAGES))
        (folder / name / "train-images-idx3-ubyte.gz").write_bytes(gzip.compress(bytes(16) + pixels))
        (folder / name / "train-labels-idx1-ubyte.gz").write_bytes(gzip.compress(bytes(8) + labels))
    for classes, member, coarse in [(10, "data_batch_1.bin", b""), (100, "train.bin", b"\x13")]:
        # Red holds the image's number, green the row and blue the column.
        rows, columns = np.indices((32, 32), np.uint8)
        planes = rows.tobytes() + columns.tobytes()
        records = b"".join(coarse + bytes([i % 10] + [i] * 1024) + planes for i in range(IMAGES))
        with tarfile.open(folder / f"cifar/cifar-{classes}-binary.tar.gz", "w:gz") as archive:
            for name in (member, "test_batch.bin"):
                info = tarfile.TarInfo(f"cifar/{name}")
                info.size = len(records)
                archive.addfile(info, io.BytesIO(records))
    with zipfile.ZipFile(folder / "beans/train.zip", "w") as archive:
        for i in range(IMAGES):
            with archive.open(f"train/class_{i % 3}/{i}.jpg", "w") as file:
                Image.new("RGB", (80, 80), (100 * (i % 3), 0, 0)).save(file, "JPEG")


def write_series(folder, random):
    times = pd.date_range("2014-04-01", periods=14 * 288, freq="5min")
    for name, jump in [("small_noise", 0), ("jumpsdown", -500)]:
        values = np.sin(np.arange(len(times)) * 2 * np.pi / 288) + 0.1 * random.normal(size=len(times))
        values[3000:3010] += jump
        values[1000] += jump
        pd.DataFrame({"timestamp": times, "value": values}).to_csv(
            folder / f"nab/art_daily_{name}.csv", index=False
        )
    windows = {"artificialWithAnomaly/art_daily_jumpsdown.csv": [[str(times[2787]), str(times[3189])]]}
    (folder / "nab/combined_windows.json").write_text(json.dumps(windows))


def write_tables(folder, random):
    for table in TABLES.values():
        frame = pd.DataFrame(random.normal(size=table.shape).round(3))
        for column in table.categories:
            frame[column] = random.choice(["a", "b", "?"], len(frame))
        label = frame.columns[table.label]
        frame[label] = random.choice([0, 12], len(frame))
        if table.file == "iris.csv":
            frame[label] = np.where(frame[0] > 0, "large", "small")
        frame.to_csv(folder / "tabular" / table.file, header=bool(table.header_rows), index=False)


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    folder = tmp_path_factory.mktemp("data")
    for name in ("mnist", "fashion-mnist", "cifar", "beans", "nab", "tabular"):
        (folder / name).mkdir()
    for write in (write_images, write_series, write_tables):
        write(folder, np.random.default_rng(0))
    return folder


def arguments(data, out, text):
    return ["--data", str(data), "--out", str(out), *text.split()]


def train(paper, data, out, text):
    """The command without its report."""
    options = paper.parser().parse_args(arguments(data, out, text))
    for experiment in paper.selected(options):
        runner.run_experiment(experiment, options)
    return results.load(out)


@pytest.mark.parametrize(
    ("paper", "experiment"), EXPERIMENTS, ids=[f"{e.dataset}-{e.network}" for _, e in EXPERIMENTS]
)
def test_every_experiment_trains(paper, experiment, data, tmp_path, device):
    options = paper.parser().parse_args(
        arguments(data, tmp_path, f"--device {device} --seeds 0 --epochs 2 --examples 10")
    )
    options.activations, options.folds = (["ES"], [0]) if paper.cross_validates else (["per-channel"], [None])
    recipe = replace(experiment.recipe, batch_size=4 if device == "cuda" else 8)
    runner.run_experiment(replace(experiment, recipe=recipe), options)
    [run] = results.load(tmp_path).values()
    assert run["backend"] == tanhexp_cuda.backend(device)
    assert np.isfinite(run["loss_curve"]).all()
    assert run["loss_curve"][0] != run["loss_curve"][1]
    assert paper.cross_validates or run["mean_abs_alpha"] != 1


def test_variants_command_writes_its_report(data, tmp_path, device):
    text = "--datasets cifar-10 nab --networks lenet-5 autoencoder --activations relu learn-alpha --seeds 0 1"
    variants.PAPER.main(arguments(data, tmp_path, f"{text} --epochs 1 --examples 20 --device {device}"))
    table = pd.read_csv(tmp_path / "accuracy.csv", index_col="activation")
    runs = [
        run for run in results.load(tmp_path).values() if run["activation"] == "relu" and "accuracy" in run
    ]
    losses = [run["loss"] for run in runs]
    assert table.loc["relu", ["seeds", "loss", "loss_sd"]].tolist() == pytest.approx(
        [2, np.mean(losses), np.std(losses, ddof=1)], rel=1e-4
    )
    assert table["paper_accuracy"].to_dict() == {"relu": 0.7003, "learn-alpha": 0.4421}
    detectors = pd.read_csv(tmp_path / "anomalies.csv")
    assert (detectors["flagged_inside"] >= 10).all()
    assert (detectors["flagged_outside"] >= 1).all()
    for name in ("anomalies.png", "curves.png"):
        assert Image.open(tmp_path / name).format == "PNG"


def test_switching_command_writes_its_report(data, tmp_path, device):
    text = f"--datasets iris --activations EE SS ES RT --seeds 0 1 --epochs 8 --device {device}"
    switching.PAPER.main(arguments(data, tmp_path, text))
    table = pd.read_csv(tmp_path / "accuracy.csv", index_col="activation")
    assert table.loc["EE", "accuracy"] > 0.9 > 0.6 > table.loc["EE", "majority"]
    assert (table["fits"] == 2 * FOLDS).all()
    assert pd.read_csv(tmp_path / "pairs.csv")["activation"].tolist() == ["ES"]
    assert len(pd.read_csv(tmp_path / "variances.csv")) == 2 * 4
    assert "| iris" in (tmp_path / "pairs.md").read_text()
    assert Image.open(tmp_path / "gains.png").format == "PNG"


@pytest.mark.parametrize("dataset", ["iris", "beans"])
def test_an_interrupted_command_resumes_to_the_same_results(dataset, data, tmp_path, monkeypatch):
    text = (
        f"--datasets {dataset} --activations RR TE --seeds 0 --folds 0 --epochs 1 --examples 10 --device cpu"
    )
    whole = train(switching.PAPER, data, tmp_path / "whole", text)
    save, saved = results.save, []

    def save_then_interrupt(out, records):
        save(out, records)
        saved.extend(record["activation"] for record in records)
        if len(saved) == 1:
            raise KeyboardInterrupt

    monkeypatch.setattr(results, "save", save_then_interrupt)
    with pytest.raises(SystemExit) as stop:
        switching.PAPER.main(arguments(data, tmp_path, text))
    assert stop.value.code == 130
    assert train(switching.PAPER, data, tmp_path, text) == whole
    assert saved == ["RR", "TE"]
    assert len(train(switching.PAPER, data, tmp_path, text + " --epochs 2")) == 4


def test_a_stacked_run_does_not_depend_on_its_stack(data, tmp_path, device):
    text = f"--datasets zoo --activations ET --epochs 3 --device {device}"
    together = train(switching.PAPER, data, tmp_path / "together", f"{text} --seeds 0 1")
    [(key, alone)] = train(switching.PAPER, data, tmp_path / "alone", f"{text} --seeds 1 --folds 3").items()
    assert together[key]["loss_curve"] == pytest.approx(alone["loss_curve"], rel=1e-4)


def test_the_loop_matches_plain_training(device):
    inputs, labels = torch.randn(12, 2, 5, device=device), torch.randint(3, (12, 2), device=device)
    layers = two_hidden_layers(ACTIVATIONS["ES"].alternate(), 5, 3, [0, 1])
    model = nn.Sequential(*layers, Permute([0, 2, 1])).to(device)
    plain = [nn.Linear(*layer.weight.shape[1:], device=device) for layer in layers[::2]]
    for linear, stacked in zip(plain, layers[::2], strict=True):
        linear.load_state_dict({"weight": stacked.weight[1].T, "bias": stacked.bias[1, 0]})
    optimizer = torch.optim.Adam(nn.ModuleList(plain).parameters(), eps=1e-7)

    def loss():
        x = plain[0](inputs[:, 1])
        return nn.functional.cross_entropy(plain[2](plain[1](x * x.exp().tanh()).sigmoid()), labels[:, 1])

    expected = []
    for epoch in range(8):
        optimizer.param_groups[0]["lr"] = 0.01 * 0.7**epoch
        optimizer.zero_grad()
        loss().backward()
        optimizer.step()
        expected.append(loss().item())

    examples = Examples(inputs, labels)
    training = Training(
        model,
        [{"params": list(model.parameters())}],
        Split(examples, examples),
        Recipe(8, 12, adam, 0.01, 0.7),
        0,
    )
    list(runner.side_by_side([training.steps()], [0]) if device == "cuda" else training.steps())
    assert [epoch["loss"][1].item() for epoch in training.validation] == pytest.approx(expected, rel=1e-4)


def test_folds_cover_every_row_once_and_are_scaled_by_their_training_rows(data):
    task = TableTask("zoo", data, None)
    train_part, validation_part = task.split(tuple(Run(3, fold) for fold in range(FOLDS)), CPU)
    assert sorted(np.concatenate([Run(3, fold).rows(101)[1] for fold in range(FOLDS)])) == list(range(101))
    assert (validation_part.targets != PADDING).sum(0).tolist() == [21, 20, 20, 20, 20]
    assert (train_part.targets != PADDING).sum(0).tolist() == [80, 81, 81, 81, 81]
    train_rows, validation_rows = (task.frame.to_numpy()[rows] for rows in Run(3, 0).rows(101))
    expected = (validation_rows - train_rows.mean(0)) / train_rows.std(0)
    np.testing.assert_allclose(validation_part.inputs[:, 0], expected, atol=1e-5)


def test_padding_is_not_scored():
    logits = torch.tensor([[2.0, 0.0], [2.0, 0.0], [9.0, 0.0]])[:, :, None]
    examples = Examples(logits, torch.tensor([[0], [1], [PADDING]]))
    training = Training(
        nn.Sequential(), [{"params": [torch.zeros(1)]}], Split(examples, examples), Recipe(1, 1, adam, 0.1), 0
    )
    scores = training.evaluate(examples)
    assert scores["accuracy"].item() == 0.5
    assert scores["loss"].item() == pytest.approx(np.log1p(np.exp(2)) - 1)


def test_layer_variances_match_the_chain_rule():
    layers = two_hidden_layers(ACTIVATIONS["ST"].alternate(), 4, 3, [0])
    x, labels = torch.randn(50, 4), torch.randint(3, (50,))
    [found] = layer_variances(
        nn.Sequential(*layers, Permute([0, 2, 1])), Examples(x[:, None], labels[:, None])
    )
    first, second, third = (layer.weight[0].detach() for layer in layers[::2])
    output_1 = (x @ first).sigmoid()
    output_2 = (output_1 @ second).tanh()
    gradient_2 = ((output_2 @ third).softmax(1) - torch.eye(3)[labels]) @ third.T * (1 - output_2**2)
    gradient_1 = gradient_2 @ second.T * output_1 * (1 - output_1)
    expected = {
        "output_1": output_1,
        "output_2": output_2,
        "gradient_1": gradient_1,
        "gradient_2": gradient_2,
    }
    assert found == pytest.approx(
        {name: value.var(0).mean().item() for name, value in expected.items()}, rel=1e-4
    )


def test_win_counts_and_epochs_to_the_threshold():
    def curves(*seeds):
        return pd.Series(seeds, pd.MultiIndex.from_product([range(len(seeds)), [0]], names=["seed", "fold"]))

    pair = curves([0.7, 0.8, 0.9], [0.1, 0.6, 0.7], [0.0, 0.0, 1.0])
    row = switching_report.compare(
        pair, curves([0.1, 0.2, 0.6], [0.1, 0.2, 0.5]), curves([0.5, 0.6, 0.8], [0.5, 0.6, 0.7])
    )
    expected = {"seeds": 2, "bc1": 2, "bc2": 1, "gain1": 0.25, "gain2": 0.05, "threshold": 0.55}
    expected |= {"epochs_pair": 1.5, "epochs_1": 3, "epochs_2": 1.5}
    assert {name: row[name] for name in expected} == pytest.approx(expected)


def test_the_corrected_t_test_widens_the_plain_one():
    differences = np.random.default_rng(0).normal(0.3, 1, 50)
    t = stats.ttest_1samp(differences, 0).statistic / np.sqrt(1 + 50 / 4)
    assert switching_report.corrected_t_test(differences) == pytest.approx(2 * stats.t.sf(t, 49))
    assert switching_report.corrected_t_test(np.zeros(50)) == 1


def test_a_row_is_flagged_only_if_all_its_windows_are():
    windows = np.zeros(1000, bool)
    windows[100 : 100 + 290] = windows[600 : 600 + 287] = True
    assert anomalies.flagged_rows(windows).tolist() == [387, 388, 389]


def test_augmentation_shifts_and_mirrors_in_training_only():
    images = torch.rand(1, 32, 32, 3)
    padded = np.pad(images[0], [(3, 3), (3, 3), (0, 0)], "edge")
    crops = [padded[top : top + 32, left : left + 32] for top in range(7) for left in range(7)]
    allowed = {crop[:, ::direction].tobytes() for crop in crops for direction in (1, -1)}
    assert {image.numpy().tobytes() for image in ShiftAndFlip()(images.repeat(1500, 1, 1, 1))} == allowed
    assert ShiftAndFlip().eval()(images) is images


@pytest.mark.parametrize("dataset", ["cifar-10", "cifar-100"])
def test_cifar_records_are_decoded(dataset, data):
    read, classes = IMAGE_SETS[dataset]
    images, labels = read(data, classes)
    assert labels.tolist() == [i % 10 for i in range(IMAGES)]
    assert images[13, 5, 7].tolist() == [13, 5, 7]


@pytest.mark.parametrize(("name", "decay"), [("decay-1e-2", 1e-2), ("decay-1e-2-spared", 0)])
def test_weight_decay_reaches_alpha_unless_it_is_spared(name, decay):
    model = nn.Sequential(nn.Linear(2, 2), ACTIVATIONS[name].alternate()(2))
    decays = {
        p: group["weight_decay"]
        for group in ACTIVATIONS[name].parameter_groups(model)
        for p in group["params"]
    }
    assert (decays[model[0].weight], decays[model[1].alpha]) == (1e-2, decay)


@pytest.mark.parametrize("fault", ["missing", "cut short", "not data"])
@pytest.mark.parametrize(
    ("paper", "dataset", "file"),
    [
        (variants.PAPER, "mnist", "mnist/train-images-idx3-ubyte.gz"),
        (variants.PAPER, "mnist", "mnist/train-labels-idx1-ubyte.gz"),
        (variants.PAPER, "cifar-100", "cifar/cifar-100-binary.tar.gz"),
        (variants.PAPER, "nab", "nab/art_daily_jumpsdown.csv"),
        (variants.PAPER, "nab", "nab/combined_windows.json"),
        (switching.PAPER, "beans", "beans/train.zip"),
        (switching.PAPER, "iris", "tabular/iris.csv"),
    ],
)
def test_a_bad_file_is_named(paper, dataset, file, fault, data, tmp_path, capsys):
    path = tmp_path / file
    shutil.copytree((data / file).parent, path.parent)
    content = path.read_bytes()
    path.unlink()
    if fault != "missing":
        path.write_bytes(content[: len(content) // 2] if fault == "cut short" else b"<html>Not found</html>")
    with pytest.raises(SystemExit) as stop:
        paper.main(arguments(tmp_path, tmp_path / "out", f"--datasets {dataset}"))
    assert stop.value.code == 1
    assert f"{path} is {'missing' if fault == 'missing' else 'damaged'}" in capsys.readouterr().err
    assert not (tmp_path / "out").exists()


def test_without_a_folder_a_file_is_downloaded_once(tmp_path, monkeypatch):
    monkeypatch.setattr(torch.hub, "get_dir", lambda: str(tmp_path / "cache"))
    source = tmp_path / "source"
    with (
        pytest.raises(DataError, match=r"iris\.csv could not be downloaded"),
        data_file(None, "tabular/iris.csv", source.as_uri()),
    ):
        pass
    for content in ("first", "second"):
        source.write_text(content)
        with data_file(None, "tabular/iris.csv", source.as_uri()) as path:
            downloaded = path.read_text()
        assert downloaded == "first"


@pytest.mark.parametrize(
    "text", ["--epochs 0", "--activations swish", "--datasets nab --networks alexnet", "--report-only"]
)
def test_a_bad_command_line_is_refused(text, data, tmp_path):
    with pytest.raises(SystemExit) as stop:
        variants.PAPER.main(arguments(data, tmp_path, text))
    assert stop.value.code == 2
    assert not list(tmp_path.iterdir())
