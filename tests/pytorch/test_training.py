"""Mixed precision, checkpointing, inference mode, the meta device and copies of a model."""

import copy
import io
import pickle
from functools import partial

import oracle
import pytest
import torch
from comparison import without_the_error_of_s
from forms import FORMS
from harness import (
    Layers,
    assert_matches,
    assert_on_kernels,
    batch,
    exact,
    kernels_run,
    overflowing,
    step,
    weights_for,
    widened,
    with_gradients,
)
from torch._subclasses import FakeTensorMode
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

import tanhexp_cuda

every_form = pytest.mark.parametrize("form", FORMS, ids=str)


@every_form
@pytest.mark.parametrize("low", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("x_is_low", [False, True], ids=["float32_x", "low_x"])
def test_autocast_keeps_the_dtype_and_accuracy_of_x(form, low, x_is_low, device, path):
    """The second operand has the other dtype, as a residual stream does beside a convolution's output."""
    dtype, other_dtype = (low, torch.float32) if x_is_low else (torch.float32, low)
    inputs = overflowing(form, device, dtype)[0], *overflowing(form, device, other_dtype)[1:]
    with torch.autocast(device, low):
        y, gradients = with_gradients(form, inputs)
    assert y.dtype == dtype
    gradients = without_the_error_of_s(form, inputs, weights_for(y), gradients)
    assert_matches((y, gradients), with_gradients(partial(exact, form), widened(inputs)))


@every_form
def test_grad_scaler_skips_a_step_that_overflowed_and_takes_the_next(form, device, path):
    model = Layers([form], device)
    twin, inputs = model.exact_copy(), batch(device, dtype=torch.float16)
    x = inputs[0].detach().float().requires_grad_()
    parameters, wide = [x, *model.parameters()], widened(inputs)
    before = copy.deepcopy(parameters)
    optimizer = torch.optim.SGD(parameters, lr=1.0)
    scaler = torch.amp.GradScaler(device, init_scale=2.0**20, backoff_factor=2.0**-16)

    def train():
        optimizer.zero_grad()
        with torch.autocast(device, torch.float16):
            y = model(x.half(), inputs[1])
        scaler.scale((y.float() * weights_for(y)).sum()).backward()
        scaler.step(optimizer)
        scaler.update()

    train()
    assert scaler.get_scale() == 16
    assert all(map(torch.equal, parameters, before))
    train()
    assert scaler.get_scale() == 16
    expected = with_gradients(twin, [wide[0], wide[1].detach()], twin.parameters())[1]
    assert_matches([old - new for old, new in zip(before, parameters, strict=True)], expected, torch.float16)


def save_our_ops(context, op, *args, **kwargs):
    ours = op.namespace == "tanhexp_cuda" and not op._schema.is_mutable
    return CheckpointPolicy.MUST_SAVE if ours else CheckpointPolicy.PREFER_RECOMPUTE


@every_form
@pytest.mark.parametrize(
    "options",
    [
        {"use_reentrant": True},
        {"use_reentrant": False},
        {"use_reentrant": False, "context_fn": partial(create_selective_checkpoint_contexts, save_our_ops)},
    ],
    ids=["reentrant", "non_reentrant", "selective"],
)
def test_checkpointing(form, options, device):
    inputs = overflowing(form, device)
    y = checkpoint(form, *inputs, **options)
    y.backward(weights_for(y))
    gradients = [inputs[i].grad for i in form.differentiable]
    assert_matches((y, gradients), with_gradients(partial(exact, form), inputs))


@every_form
def test_saved_tensors_may_come_back_in_another_layout(form, device):
    inputs = overflowing(form, device)

    def transposed(tensor):
        return tensor.detach().transpose(0, -1).contiguous().cpu()

    with torch.autograd.graph.saved_tensors_hooks(transposed, lambda t: t.transpose(0, -1).to(device)):
        actual = with_gradients(form, inputs)
    assert_matches(actual, with_gradients(partial(exact, form), inputs))


@every_form
def test_inference_mode(form, device):
    inputs = overflowing(form, device)
    with torch.inference_mode(), kernels_run() as names:
        outputs = [form(*inputs), form(*(tensor.clone() for tensor in inputs))]
    assert all(y.is_inference() and not y.requires_grad for y in outputs)
    assert names and not any("reference" in name for name in names)
    assert_matches(outputs, [exact(form, *inputs)] * 2)


@every_form
def test_meta_and_fake_tensors(form, device):
    inputs = overflowing(form, device, torch.bfloat16)

    def outlines(tensors):
        y, gradients = with_gradients(form, tensors)
        return [(tensor.shape, tensor.dtype) for tensor in (y, *gradients)]

    expected = outlines(inputs)
    assert outlines([tensor.to("meta") for tensor in inputs]) == expected
    with FakeTensorMode() as mode:
        assert outlines([mode.from_tensor(tensor) for tensor in inputs]) == expected


def test_a_model_built_on_the_meta_device_is_materialised_later(device):
    def build():
        norm = tanhexp_cuda.BatchNormTanhExp(torch.nn.BatchNorm1d(6), tanhexp_cuda.TanhExp(alpha=0.5))
        return torch.nn.Sequential(tanhexp_cuda.LearnableTanhExp(6, alpha=0.75, a=0.125), norm)

    with torch.device("meta"):
        model = build()
        assert model(torch.empty(4, 6, 5)).is_meta
    model.to_empty(device=device)
    for module in model.modules():
        if hasattr(module, "reset_parameters"):
            module.reset_parameters()
    x = batch(device)[0]
    z = torch.nn.functional.batch_norm(oracle.capped(x.double(), 0.75, 0.125), None, None, training=True)
    assert_matches(model(x), oracle.capped(z, 0.5, 0.0))


def saved_and_loaded(model):
    file = io.BytesIO()
    torch.save(model, file)
    file.seek(0)
    return torch.load(file, weights_only=False)


@pytest.mark.parametrize(
    "duplicate",
    [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model)), saved_and_loaded],
    ids=["deepcopy", "pickle", "torch_save"],
)
def test_a_copy_trains_on_its_own(duplicate, device):
    model, inputs = Layers(FORMS, device), batch(device)
    step(model, inputs)
    twin, duplicated = model.exact_copy(), duplicate(model)
    for tensor in model.state_dict().values():
        tensor.zero_()
    with kernels_run() as names:
        actual = step(duplicated, inputs)
    assert_matches(actual, step(twin, widened(inputs)))
    assert_on_kernels(names, *FORMS)


def test_exponential_moving_average(device):
    def averaged(model, inputs):
        average = AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(0.5))
        optimizer = torch.optim.SGD(model.parameters(), lr=1e-4)
        for _ in range(3):
            optimizer.zero_grad()
            y = model(*inputs)
            y.backward(weights_for(y))
            optimizer.step()
            average.update_parameters(model)
        return average.eval()(*inputs), list(average.parameters()), list(average.buffers())

    model, inputs = Layers(FORMS, device), batch(device)
    twin = model.exact_copy()
    assert_matches(averaged(model, inputs), averaged(twin, widened(inputs)))
