"""FSDP2 for a half-precision model, whose learned alpha and a are still float32."""

from typing import Any

from torch import Tensor, nn

from .modules import Activation, TanhExpBase, check_model


def shard_activations(model: nn.Module, **options: Any) -> None:
    """Calls `fully_shard(module, **options)` on each of our modules that has parameters.

    FSDP2 refuses two dtypes in one group. Call this before `fully_shard` is called on anything else.
    """
    from torch.distributed.fsdp import fully_shard

    check_model(model)
    for module in model.modules():
        if isinstance(module, TanhExpBase) and list(module.parameters()):
            fully_shard(module, **options)
            if isinstance(module, Activation) and module.inplace:
                _overwrite_outside_fsdp(module)


def _overwrite_outside_fsdp(module: Activation) -> None:
    """FSDP2 hands a module a view that it must not overwrite, so hooks around FSDP2's own do the writing."""
    inputs: list[Tensor] = []

    def keep(_: nn.Module, args: tuple[Tensor]) -> Tensor:
        inputs[:] = args
        return args[0].clone()

    module.inplace = False
    module.register_forward_pre_hook(keep, prepend=True)
    module.register_forward_hook(lambda _, args, output: inputs.pop().copy_(output))
