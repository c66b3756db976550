"""What the helpers need of the compiler and of pipelining. Both are imported on first use."""

import functools
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from typing import Any

import torch
import torch.distributed as dist


def all_gather_into(output: torch.Tensor, shard: torch.Tensor, group: Any) -> None:
    """Runs on the group's own stream, and makes the current one wait for it."""
    gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor  # 2.11's name
    gather(output, shard, group=group, async_op=True).wait()


def graph_compiler(
    backend: str | Callable[..., Any], inductor_options: Mapping[str, Any] | None
) -> Callable[..., Any]:
    """The function behind a backend's name: it takes a graph and its example inputs."""
    from torch._dynamo import lookup_backend

    known = torch.compiler.list_backends(exclude_tags=())
    if not callable(backend) and backend not in known:
        raise ValueError(f"backend={backend!r} is unknown. Use 'inductor' or 'aot_eager'.")
    compile_graph: Callable[..., Any] = lookup_backend(backend)
    if not inductor_options:
        return compile_graph
    if backend != "inductor":
        raise ValueError(f"inductor_options do nothing under backend={backend!r}. Leave them out.")
    return functools.partial(compile_graph, config_patches=dict(inductor_options))


def use_python_reducer() -> None:
    """Makes DDP reduce in Python for the rest of the process.

    The setting must stay: `replicate` reads it in its first forward, and dynamo in every one.
    """
    from torch._dynamo import config

    config.optimize_ddp = "python_reducer"


def compiled_autograd(compiler: Callable[[Any], Any]) -> AbstractContextManager[None]:
    from torch._dynamo.compiled_autograd import _enable

    return _enable(compiler, dynamic=False)


def schedule_class(schedule: str | type) -> type:
    from torch.distributed.pipelining import schedules

    if isinstance(schedule, str):
        schedule = schedules.get_schedule_class(schedule)
    if not isinstance(schedule, type) or not issubclass(schedule, schedules._PipelineSchedule):
        raise TypeError(f"schedule must be a schedule class or a name like '1F1B': {schedule!r}.")
    return schedule


def runs_one_stage(schedule: type) -> bool:
    from torch.distributed.pipelining.schedules import PipelineScheduleSingle

    return issubclass(schedule, PipelineScheduleSingle)


def places_stages_in_a_v(schedule: type) -> bool:
    from torch.distributed.pipelining.schedules import ScheduleDualPipeV, ScheduleZBVZeroBubble

    return issubclass(schedule, ScheduleZBVZeroBubble | ScheduleDualPipeV)


def stage_class(before_forward: Callable[[int], None]) -> type:
    """A `PipelineStage` class that calls `before_forward` with the index of each micro-batch.

    The forward that only infers shapes is not announced.
    """
    from torch.distributed.pipelining import PipelineStage

    class AnnouncingStage(PipelineStage):
        def forward_one_chunk(self, fwd_chunk_id: int, *args: Any, **kwargs: Any) -> Any:
            before_forward(fwd_chunk_id)
            return super().forward_one_chunk(fwd_chunk_id, *args, **kwargs)

        def _get_init_p2p_neighbors_ops(self) -> list[dist.P2POp]:
            """Drops a rank's messages to itself, which gloo cannot send.

            torch 2.11 makes them on the rank where a V-shaped schedule turns.
            """
            ops = super()._get_init_p2p_neighbors_ops()
            on_gloo = self.device.type == "cpu"
            return [op for op in ops if not (on_gloo and op.peer == dist.get_rank())]

    return AnnouncingStage
