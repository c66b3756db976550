"""Averages and other copies of the weights that a program keeps in a list or a dict."""

import copy
from functools import partial

import pytest
import torch
import torch.distributed._functional_collectives as funcol
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

from gradparity import Options, Restart
from kit.programs import fails, join, mlp, own_part, passes, program, reconstruct


def in_place(kept, weights, share):
    for name, weight in weights.items():
        kept[name].sub_(share * (kept[name] - weight))
    return kept


def with_new_tensors(kept, weights, share):
    for name, weight in weights.items():
        kept[name] = (1 - share) * kept[name] + share * weight
    return kept


def in_a_new_dict(kept, weights, share):
    return {name: kept[name] - share * (kept[name] - weight) for name, weight in weights.items()}


def all_at_once(kept, weights, share):
    torch._foreach_lerp_(list(kept.values()), list(weights.values()), share)
    return kept


def averaging(ctx, blend=in_place, share=lambda ctx: 0.1, late=False, shards=False, loads=True):
    join(ctx)
    torch.manual_seed(0)
    net = mlp().to(ctx.device)
    if shards:
        model = fully_shard(net, mesh=init_device_mesh(ctx.device.type, (ctx.world_size,)))
    else:
        model = DistributedDataParallel(net)
    optimizer = torch.optim.AdamW(model.parameters(), 0.01)
    kept = None if late else copy.deepcopy(net.state_dict())
    first = 0
    if ctx.restarted:
        first, weights, state, average = torch.load(ctx.folder / f"{ctx.rank}.pt")
        net.load_state_dict(weights)
        optimizer.load_state_dict(state)
        kept = average if loads else kept
    for step in range(first, 4):
        reconstruct(model, own_part(ctx, step).to(ctx.device)).backward()
        optimizer.step()
        optimizer.zero_grad()
        kept = kept or {name: param.detach().clone() for name, param in net.named_parameters()}
        kept = blend(kept, net.state_dict(), share(ctx))
        saved = step + 1, net.state_dict(), optimizer.state_dict(), kept
        torch.save(saved, ctx.folder / f"{ctx.rank}.pt")


def by_world_size(ctx):
    return 0.1 * ctx.world_size


@pytest.mark.parametrize(
    "way",
    [
        {"blend": in_place},
        {"blend": with_new_tensors},
        {"blend": in_a_new_dict},
        {"blend": all_at_once},
        {"late": True},
        {"shards": True},
    ],
    ids=lambda way: getattr(way.get("blend"), "__name__", next(iter(way))),
)
def test_an_average_in_a_dict_is_compared(way):
    passes(partial(averaging, **way))
    first = fails(partial(averaging, share=by_world_size, **way), "buffer")
    assert first.name.startswith("copy_from_line_")
    assert first.step == way.get("late", 0)


def test_an_average_that_the_ranks_never_update():
    def blend(kept, weights, share):
        return kept if share > 0.1 else in_place(kept, weights, share)

    fails(partial(averaging, blend=blend, share=by_world_size), "buffer", step=0)


def test_an_average_that_a_restart_loses():
    passes(averaging, 4, restart=Restart(after=2))
    first = fails(partial(averaging, loads=False), "restart", restart=Restart(after=2))
    assert first.name.startswith("copy_from_line_")


def in_a_list(ctx, share=lambda ctx, step: 0.1, keeps=lambda rank: True, apart=False):
    join(ctx)
    torch.manual_seed(ctx.rank * apart)
    net = mlp(nn.BatchNorm1d(16)).to(ctx.device)
    kept = [param.clone().detach() for param in net.parameters() if keeps(ctx.rank)]
    model = DistributedDataParallel(net)
    optimizer = torch.optim.AdamW(model.parameters(), 0.01)
    for step in range(3):
        reconstruct(model, own_part(ctx, step).to(ctx.device)).backward()
        optimizer.step()
        optimizer.zero_grad()
        for average, param in zip(kept, net.parameters(), strict=False):
            average.sub_(share(ctx, step) * (average - param.data))


def test_an_average_in_a_list():
    passes(in_a_list)
    assert fails(partial(in_a_list, apart=True), "buffer", step=0).ranks == (1,)
    on_first_rank = partial(in_a_list, keeps=lambda rank: rank == 0)
    passes(on_first_rank)
    fails(partial(on_first_rank, share=lambda ctx, step: by_world_size(ctx)), "buffer", step=0)


def test_an_average_may_start_apart_only_if_no_more_than_a_rounding_of_that_stays():
    def warming_up(first):
        return partial(in_a_list, share=lambda ctx, step: 0.1 if step else first, apart=True)

    passes(warming_up(1.0))
    assert fails(warming_up(0.9999), "buffer", step=0).ranks == (1,)


def with_lists_for_logs(ctx):
    """Each list has a tensor for each weight, and rightly differs between the ranks."""
    join(ctx)
    torch.manual_seed(0)
    net = mlp().to(ctx.device)
    model = DistributedDataParallel(net)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    own = [param.detach().clone().zero_() for param in net.parameters()]
    for total, param in zip(own, net.parameters(), strict=True):
        param.register_hook(lambda grad, total=total: (total.add_(grad), None)[1])
    mixed = [param.detach().clone() for param in net.parameters()]
    first = 0
    if ctx.restarted:
        first, weights = torch.load(ctx.folder / f"{ctx.rank}.pt")
        net.load_state_dict(weights)
    for step in range(first, 4):
        before = [param.detach().clone() for param in net.parameters()]
        reconstruct(model, own_part(ctx, step).to(ctx.device)).backward()
        for tensor, total in zip(mixed, own, strict=True):
            tensor.add_(total)
        optimizer.step()
        optimizer.zero_grad()
        if ctx.rank == 0:
            moves = [param.data - old for param, old in zip(net.parameters(), before, strict=True)]
            print(sum(move.norm() for move in moves))
        if step % ctx.world_size == ctx.rank:
            best = copy.deepcopy(net.state_dict())
            print(len(best))
        torch.save((step + 1, net.state_dict()), ctx.folder / f"{ctx.rank}.pt")


@pytest.mark.parametrize("after", [1, 2])
def test_lists_that_rightly_differ_raise_no_alarm(after):
    passes(with_lists_for_logs, 4, restart=Restart(after=after))


class Lookahead(torch.optim.SGD):
    def __init__(self, params):
        super().__init__(params, lr=0.1)
        self.slow = [param.detach().clone() for param in self.param_groups[0]["params"]]

    @torch.no_grad()
    def step(self):
        super().step()
        for slow, param in zip(self.slow, self.param_groups[0]["params"], strict=True):
            param.copy_(slow.lerp_(param, 0.5))


def test_slow_weights_that_an_optimizer_keeps():
    passes(program(optim=lambda model: Lookahead(model.parameters()), steps=3))


def test_an_average_that_a_hook_of_the_optimizer_updates():
    def optim(model, share):
        weights = [param.detach() for param in model.parameters()]
        kept = [weight.clone() for weight in weights]
        optimizer = torch.optim.AdamW(model.parameters(), 0.01)
        optimizer.register_step_post_hook(lambda *_: torch._foreach_lerp_(kept, weights, share()))
        return optimizer

    passes(program(optim=partial(optim, share=lambda: 0.1), steps=3), 2)
    slow = partial(optim, share=lambda: 0.1 / torch.distributed.get_world_size())
    fails(program(optim=slow), "buffer", step=0)


def test_an_average_in_a_tuple_and_updates_that_fill_another():
    def train(ctx, share):
        join(ctx)
        torch.manual_seed(0)
        model = DistributedDataParallel(mlp().to(ctx.device))
        optimizer = torch.optim.AdamW(model.parameters(), 0.01)
        weights = [param.detach() for param in model.parameters()]
        kept = tuple(weight.clone() for weight in weights)

        def update(step):
            reconstruct(model, own_part(ctx, step).to(ctx.device)).backward()
            optimizer.step()
            optimizer.zero_grad()
            torch._foreach_lerp_(kept, weights, share(ctx))
            return torch.tensor(step)

        print(tuple(map(update, range(3))))

    passes(partial(train, share=lambda ctx: 0.1))
    fails(partial(train, share=by_world_size), "buffer", step=0)


@pytest.mark.parametrize("blend", [in_place, with_new_tensors])
def test_a_whole_average_of_sharded_weights_that_begins_by_copying(blend):
    def train(ctx, share):
        join(ctx)
        torch.manual_seed(0)
        model = mlp().to(ctx.device)
        kept = copy.deepcopy(model.state_dict())
        fully_shard(model, mesh=init_device_mesh(ctx.device.type, (ctx.world_size,)))
        optimizer = torch.optim.AdamW(model.parameters(), 0.01)
        for step in range(4):
            reconstruct(model, own_part(ctx, step).to(ctx.device)).backward()
            optimizer.step()
            optimizer.zero_grad()
            whole = {name: weight.full_tensor() for name, weight in model.state_dict().items()}
            if step < 2:
                for name, weight in whole.items():
                    kept[name].copy_(weight)
            else:
                blend(kept, whole, share(ctx))

    passes(partial(train, share=lambda ctx: 0.1))
    fails(partial(train, share=by_world_size), "buffer", step=2)


def test_tensors_without_values_do_not_stop_the_search():
    kept = []

    def optim(model):
        kept.append([param.detach().clone() for param in model.parameters()])
        escaped = []
        torch.vmap(lambda row: (escaped.append(row), row)[1])(torch.ones(2, 2))
        kept.extend([escaped, nn.LazyLinear(2).double()])
        return torch.optim.AdamW(model.parameters(), 0.01)

    passes(program(optim=optim))


@pytest.mark.cpu_only
def test_following_values_waits_for_no_collective():
    def build():
        groups = [torch.distributed.new_group() for _ in range(2)]
        groups = groups[::-1] if torch.distributed.get_rank() else groups
        sums = [funcol.all_reduce(torch.ones(2), "sum", group) for group in groups]
        print(sums[0] + sums[1])
        return mlp()

    passes(program(build), options=Options(timeout=20))
