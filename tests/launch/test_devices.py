"""Which GPU each process gets. Several GPUs are simulated, by answering torch's queries."""

import os
import pickle
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist

from gradparity import run_on_ranks
from gradparity._launch import devices
from gradparity._launch.pickling import SourceFiles, dumps, loads

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def gpu(index):
    return torch.device("cuda", index)


@pytest.fixture
def machine(monkeypatch):
    state = SimpleNamespace(count=8, current=None)

    def current_device():
        assert state.current is not None, "CUDA was touched before the device was chosen."
        return state.current

    monkeypatch.setattr(torch.cuda, "device_count", lambda: state.count)
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: state.current is not None)
    monkeypatch.setattr(torch.cuda, "current_device", current_device)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    return state


@pytest.fixture
def torchrun(monkeypatch):
    def become(local_rank, local_size):
        monkeypatch.setenv("LOCAL_RANK", str(local_rank))
        monkeypatch.setenv("LOCAL_WORLD_SIZE", str(local_size))

    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield become
    dist.destroy_process_group()


@pytest.mark.parametrize(
    ("ranks", "gpus", "expected"),
    [(2, 8, [0, 1]), (4, 4, [0, 1, 2, 3]), (3, 1, [0, 0, 0]), (4, 2, [0, 1, 0, 1])],
)
def test_ranks_share_gpus_only_when_they_outnumber_them(machine, ranks, gpus, expected):
    machine.count = gpus
    placement = devices.place_ranks(ranks, gpu(0), {})
    assert list(placement.gpus) == expected and placement.shares_gpus == (ranks > gpus)
    variables = [placement.variables(rank, 1) for rank in range(ranks)]
    assert [int(each["LOCAL_RANK"]) for each in variables] == expected
    assert len({each.get("NCCL_HOSTID") for each in variables}) == (ranks if ranks > gpus else 1)
    assert (variables[0].get("NCCL_NET") == "Socket") == (ranks > gpus)


@pytest.mark.parametrize(
    ("ranks", "current", "listed", "physical"),
    [
        (2, None, None, ["1", "2"]),
        (7, 3, None, ["0", "1", "2", "4", "5", "6", "7"]),
        (2, 5, None, ["0", "1"]),
        (8, None, None, [str(index) for index in range(8)]),
        (2, 1, "7,6,5,4,3,2,1,0", ["7", "5"]),
    ],
)
def test_the_reference_keeps_the_callers_gpu_to_itself_if_one_is_spare(
    machine, monkeypatch, ranks, current, listed, physical
):
    machine.current = current
    if listed:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", listed)
    reference = devices.callers_device("cuda")
    placement = devices.place_ranks(ranks, reference, {})
    assert reference == gpu(current or 0)
    assert [placement.device(rank) for rank in range(ranks)] == list(map(gpu, range(ranks)))
    visible = {**os.environ, **placement.variables(0, 1)}.get("CUDA_VISIBLE_DEVICES")
    assert (visible or "0,1,2,3,4,5,6,7").split(",")[:ranks] == physical


def test_gpus_that_the_options_name_are_not_rearranged(machine):
    placement = devices.place_ranks(2, gpu(0), {"CUDA_VISIBLE_DEVICES": "4,5,6"})
    assert (placement.gpus, placement.visible) == ((0, 1), None)


@pytest.mark.parametrize(("current", "expected"), [(None, 3), (0, 3), (3, 3), (7, 7)])
def test_under_torchrun_a_rank_takes_its_own_gpu(machine, torchrun, current, expected):
    torchrun(local_rank=3, local_size=4)
    machine.current = current
    assert devices.callers_device("cuda") == gpu(expected)


@pytest.mark.parametrize(("local_size", "expected"), [(4, 7), (8, 0)])
def test_under_torchrun_the_reference_takes_a_spare_gpu(machine, torchrun, local_size, expected):
    torchrun(local_rank=0, local_size=local_size)
    assert devices.reference_device_in_place(gpu(0)) == gpu(expected)


def test_a_device_in_a_callable_becomes_the_ranks_own(machine):
    device, bare = gpu(0), torch.device("cuda")
    pickled = dumps(lambda: (device, bare), SourceFiles())
    machine.current = 5
    assert loads(pickled)() == (gpu(5), bare)


def test_a_cuda_storage_is_loaded_onto_the_ranks_own_gpu(machine, monkeypatch):
    with monkeypatch.context() as saving:
        saving.setattr(torch.serialization, "location_tag", lambda storage: "cuda:0")
        pickled = pickle.dumps(torch.arange(3.0))
    moved_to, machine.current = [], 5
    monkeypatch.setattr(
        torch.storage, "_to", lambda storage, device, blocking: moved_to.append(device) or storage
    )
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: False)
    assert loads(pickled).tolist() == [0, 1, 2] and moved_to == [gpu(5)]


@needs_gpu
def test_cuda_tensors_and_models_in_a_closure_arrive(monkeypatch):
    monkeypatch.setenv("NCCL_NET", "IB")  # which ranks that share a GPU cannot use
    target, model = torch.arange(3.0, device="cuda"), torch.nn.Linear(3, 1).cuda()

    def look(ctx):
        dist.all_reduce(target)
        return target.device == model.weight.device == ctx.device, target.tolist()

    size = torch.cuda.device_count() + 1
    expected = [(True, [0, size, 2 * size])] * size
    assert run_on_ranks(look, world_size=size, device="cuda") == expected


@pytest.mark.parametrize(
    ("variables", "visible"),
    [
        ({"HIP_VISIBLE_DEVICES": "5,6,7", "CUDA_VISIBLE_DEVICES": "1,2,3"}, "6,7,5"),
        ({"ROCR_VISIBLE_DEVICES": "5,6,7"}, "1,2,0"),
    ],
)
def test_rocms_own_variables_come_first(machine, monkeypatch, variables, visible):
    machine.count = 3
    monkeypatch.setattr(torch.version, "hip", "7.0")
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert devices.place_ranks(2, gpu(0), {}).variables(0, 1)["HIP_VISIBLE_DEVICES"] == visible


def test_tensors_are_copied_by_ipc_only_within_one_gpu(machine):
    def beside(gpus):
        machine.count = gpus
        placement = devices.place_ranks(2, gpu(0), {})
        return [placement.is_beside(rank, gpu(0), {}) for rank in range(2)]

    assert [beside(1), beside(2), beside(3)] == [[True, True], [True, False], [False, False]]
