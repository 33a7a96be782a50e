"""Every private name of torch's that cuaccum relies on. Import it only once torch is in use."""

import sys
from collections import OrderedDict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

_C: Any = torch._C

LIBRARY: str = _C.__file__
# A device's current stream as an address, twenty times as fast as `torch.cuda.current_stream`.
raw_stream: Callable[[int], int] = getattr(_C, "_cuda_getCurrentRawStream", int)
mark_written: Callable[[Sequence[object]], None] = _C._increment_version
version: Callable[[object], int] = attrgetter("_version")
is_lazy_zero: Callable[[Tensor], bool] = Tensor._is_zerotensor
copy_all: Callable[[list[Tensor], list[Tensor]], object] = torch._foreach_copy_

any_autocast: Callable[[], bool] = _C._is_any_autocast_enabled
will_execute: Callable[[object], bool] = _C._will_engine_execute_node
tensor_hooks: Callable[[Tensor], dict[object, Any] | None] = attrgetter("_backward_hooks")
accumulation_hooks: Callable[[Tensor], Mapping[int, object] | None] = attrgetter(
    "_post_accumulate_grad_hooks"
)
not_compiled: Any = torch._disable_dynamo  # type: ignore[attr-defined]
state_dict_hooks: Callable[[object], Iterable[Mapping[int, Callable[..., Any]]]] = attrgetter(
    "_optimizer_state_dict_pre_hooks", "_optimizer_state_dict_post_hooks"
)
load_hooks: Callable[[object], Iterable[Mapping[int, Callable[..., Any]]]] = attrgetter(
    "_optimizer_load_state_dict_pre_hooks", "_optimizer_load_state_dict_post_hooks"
)
own_parameters: Callable[[object], Mapping[str, Any]] = attrgetter("_parameters")
insides: Callable[[Tensor], int] = attrgetter("_cdata")  # which `swap_tensors` exchanges
base: Callable[[Tensor], Tensor | None] = attrgetter("_base")
UNSCALES_BY_ITSELF = "_step_supports_amp_scaling"  # what GradScaler asks of an optimizer


def set_tensor_hooks(tensor: Any, hooks: Mapping[object, Any]) -> None:
    """Later changes to the tensor's dict of hooks take effect. An OrderedDict is kept as it is."""
    tensor._backward_hooks = hooks if isinstance(hooks, OrderedDict) else OrderedDict(hooks)


def reattach_hooks(tensor: Any) -> None:
    """`swap_tensors` leaves them with the tensor, but unknown to autograd."""
    for name in "_backward_hooks", "_post_accumulate_grad_hooks":
        if (hooks := getattr(tensor, name)) is not None:
            setattr(tensor, name, hooks)


def allocate(size: int, device: int) -> Tensor:
    """Bytes from torch's pool for a GPU."""
    return torch.empty(size, dtype=torch.uint8, device=device)


# Whether torch.func or the tracer is at work, and forward-mode differentiation's level, or -1.
in_torch_func: Callable[[], bool] = _C._are_functorch_transforms_active
in_jit_trace: Callable[[], bool] = _C._is_tracing
dual_level: Callable[[], int] = partial(getattr, forward_ad, "_current_level")
this_pass: Callable[[], int] = _C._current_graph_task_id  # a number for the running backward pass
this_node: Callable[[], Any] = _C._current_autograd_node


def after_backward(callback: Callable[[], None]) -> None:
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def hook_first(tensor: Any, hook: Callable[[Tensor], Tensor | None]) -> Any:
    """`register_hook`, ahead of the hooks that the tensor has."""
    earlier = list(tensor._backward_hooks or ())
    handle = tensor.register_hook(hook)
    for key in earlier:  # the engine ignores `move_to_end`
        tensor._backward_hooks[key] = tensor._backward_hooks.pop(key)
    return handle


def is_traced_input(tensor: Tensor) -> bool:
    """Whether it is as it came, in a graph whose backward is traced ahead."""
    traced = isinstance(tensor, torch._subclasses.functional_tensor.FunctionalTensor)
    changed: Any = torch._functionalize_has_data_mutation  # type: ignore[attr-defined]
    return traced and not changed(tensor.elem)  # type: ignore[attr-defined]


def replays_backward() -> bool:
    """While a graph is compiled: whether CUDA graphs or compiled autograd will run its backward."""
    from torch._dynamo import compiled_autograd, config
    from torch._inductor.config import triton

    on = config.compiled_autograd or compiled_autograd.compiled_autograd_enabled
    return bool(on or triton.cudagraphs)


def in_compiled_autograd() -> bool:
    return bool(loaded("torch._dynamo.compiled_autograd", "in_compiled_autograd_region"))


def bare_apply(function: Any) -> Callable[..., Tensor]:
    """`function.apply` without torch's Python around its two passes, which serves torch.func."""
    function._backward_cls.apply = function.backward
    apply: Callable[..., Tensor] = vars(_C._FunctionBase)["apply"].__get__(None, function)
    return apply


def references(tensor: Any) -> tuple[int, int, int]:
    """To a tensor from Python, to it from C++, and to its memory from other tensors."""
    storage = _C._storage_Use_Count(tensor.untyped_storage()._cdata)
    return sys.getrefcount(tensor), tensor._use_count(), storage


def local(tensor: Any) -> Any:
    """This rank's part of a DTensor, with no autograd between. Anything else is returned."""
    return getattr(tensor, "_local_tensor", tensor)


def spread_like(tensor: Any, part: Tensor) -> Tensor:
    """The inverse. `DTensor.from_local` would move an offloaded part to the mesh's device."""
    if (spec := getattr(tensor, "_spec", None)) is None:
        return part
    spec = replace(spec, tensor_meta=spec.tensor_meta._replace(dtype=part.dtype))
    return loaded("torch.distributed.tensor", "DTensor")(part, spec, requires_grad=False)


def is_flattened(tensor: object) -> bool:
    """Whether it belongs to the older FullyShardedDataParallel."""
    return getattr(tensor, "_fsdp_flattened", False) or getattr(tensor, "_is_flat_param", False)


def loaded(module: str, name: str) -> Any:
    """A name from a part of torch that only some programs import, or None."""
    return getattr(sys.modules.get(module), name, None)


ddp_parameters: Callable[[object], list[Tensor]] = attrgetter("_module_parameters")
ddp_delayed: Callable[[object], list[Tensor]] = attrgetter("_delay_all_reduce_params")
ddp_hooks: Callable[[object], list[object]] = attrgetter("_comm_hooks")


def ddp_divides_by_all(ddp: Any) -> bool:
    """False inside a `join` that divides by the ranks that still have data."""
    return getattr(ddp, "_divide_by_initial_world_size", True)


def around_ddp_forward(before: Callable[[Any], None], after: Callable[[Any], None]) -> None:
    """For every wrapper. A global module hook would slow all modules, and be traced by dynamo."""

    def following(ours: Callable[[Any], None], theirs: Callable[..., Any]) -> Any:
        def both(ddp: Any, *args: Any, **named: Any) -> Any:
            ours(ddp)
            return theirs(ddp, *args, **named)

        return not_compiled(both)

    kind: Any = torch.nn.parallel.DistributedDataParallel
    kind._pre_forward = following(before, kind._pre_forward)
    kind._post_forward = following(after, kind._post_forward)


def ddp_sums_in_fp32(ddp: Any, rebuild: bool) -> None:
    """Until its buckets are built again, which is collective, DDP fills 16-bit copies of them."""
    reducer = ddp.reducer
    reducer._set_mixed_precision_param_dtype(torch.float32)
    if rebuild:
        reducer._reset_state()
        reducer._push_all_rebuilt_params()
        reducer._rebuild_buckets()
        reducer._reset_state()  # so that it still learns the order of the backward pass


def fsdp_units() -> list[Any]:
    """The groups of parameters that `fully_shard` gathers and reduces together."""
    units: list[Any] = []
    for state in (
        loaded("torch.distributed._composable_state", "_module_state_mapping") or {}
    ).values():
        fields = vars(state()) if state() else {}
        units += fields.get("_fsdp_param_groups") or [fields.get("_fsdp_param_group")]
    return [unit for unit in units if unit is not None]


def fsdp_parameters(unit: Any) -> list[tuple[Tensor, Tensor | None, bool]]:
    """Each shard, the parameter that it is gathered into, and whether that is a DTensor too."""
    return [
        (p.sharded_param, getattr(p, "_unsharded_param", None), p.is_dtensor)
        for p in unit.fsdp_params
    ]


def fsdp_keeps_fp32(unit: Any) -> None:
    """Else it rounds the reduced gradient to the shards' dtype. torch 2.16 asks the shards."""
    unit._orig_dtype = torch.float32
