"""Scripts as they are started: by the command, with their own workers or port, or for a GPU."""

import os
import subprocess
import sys

import pytest
import torch
import torch.distributed as dist
from torch import nn

import gradparity as gp
from gradparity._command import main
from kit.programs import fails, join, own_part, passes, program, reconstruct, update

pytestmark = pytest.mark.cpu_only

LOOP = """
import os, sys, torch, torch.distributed as dist

def loop(rank, size, batch=8, device="cpu", steps=3, factor=1, **wrapping):
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(6, 2).to(device), **wrapping)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    print("training")
    torch.manual_seed(0)
    for rows in torch.randn(steps, size, batch // size, 6):
        (model(rows[rank].to(device)).square().mean() * factor).backward()
        optimizer.step()
        optimizer.zero_grad()
"""
ARGUMENTS = """
dist.init_process_group("gloo")
share, ranks, folder, braces = sys.argv[1:5]
assert (ranks, braces) == (os.environ["WORLD_SIZE"], "{a}") and os.path.isdir(folder)
factor = int(ranks) if "--summed" in sys.argv else 1
loop(dist.get_rank(), int(ranks), int(share) * int(ranks), factor=factor)
"""
FIELDS = ["{8/ranks}", "{ranks}", "{folder}", "{a}"]


@pytest.fixture
def script(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def write(text):
        (tmp_path / "train.py").write_text(LOOP + text)
        return lambda ctx: gp.run_script("train.py", ctx.world_size)

    return write


def test_the_command_from_a_shell(script):
    script(ARGUMENTS)
    words = [sys.executable, "-m", "gradparity", "--report", "run.json", "train.py", *FIELDS]
    run = subprocess.run([*words, "--summed"], capture_output=True, text=True)
    assert (run.returncode, run.stderr) == (1, "")
    assert run.stdout.startswith("Parity fails in the grad stage") and "train.py:10" in run.stdout
    assert gp.Report.load("run.json").findings[0].cause == "scaled"


@pytest.mark.parametrize("words", [["train.py"], ["--verbose", "-m", "train"]])
def test_a_pass_of_a_script_that_ends_sooner(script, capsys, words):
    script(ARGUMENTS)
    assert main([*words, *FIELDS]) == 0
    printed = capsys.readouterr().out
    assert "Parity holds over 3 steps." in printed
    assert ("[rank 1] training" in printed) == ("--verbose" in words)


def test_what_the_runs_printed_is_shown_on_an_error(script, capsys):
    script(ARGUMENTS)
    assert main(["--steps", "4", "train.py", *FIELDS]) == 2
    printed = capsys.readouterr()
    assert "[rank 1] training" in printed.out and "ended after 3 updates" in printed.err


@pytest.mark.parametrize(
    ("words", "said"),
    [
        ([], "script"),
        (["missing.py"], "no script missing.py"),
        (["--steps", "0", "train.py"], "above 0"),
        (["--nnodes=2", "train.py"], "--nnodes"),
        (["--steps", "2", "--restart-after", "2", "train.py"], "larger than"),
        (["--restart-nproc", "2", "train.py"], "needs --restart-after"),
        (["--report", "train.py", "train.py"], "must end in"),
        (["--report", "no/run.json", "train.py"], "no folder no"),
        (["--waive", "everything", "train.py"], "'everything'"),
        (["--waive", "unknown", "train.py"], "Name the tensors"),
        (["train.py", "--batch={7/ranks}"], "no whole number"),
    ],
)
def test_a_wrong_argument_gets_one_line(script, capsys, words, said):
    script("")
    with pytest.raises(SystemExit, match="2"):
        main(words)
    (line,) = capsys.readouterr().err.splitlines()
    assert said in line


SPAWNING = """
def worker(rank, size):
    os.environ.update(MASTER_ADDR="localhost", MASTER_PORT="29517")
    dist.init_process_group("gloo", rank=rank, world_size=size)
    loop(rank, size)

torch.multiprocessing.spawn(worker, ({0},), nprocs={0})
"""


def test_a_script_that_starts_its_own_workers_at_its_own_port(script):
    passes(script(SPAWNING.format("torch.cuda.device_count()")))
    with pytest.raises(gp.WorkerError, match=r"starts 2 workers.*\{ranks\}"):
        gp.check_training(script(SPAWNING.format(2)))


PROCESSES = """
import multiprocessing

def join(rank, size):
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="29512")
    dist.init_process_group("gloo", rank=rank, world_size=size)

def worker(rank, size):
    join(rank, size)
    loop({}, size)

def prepare(queue):
    queue.put(os.getpid())

queue = multiprocessing.Queue()
multiprocessing.Process(target=prepare, args=(queue,)).start()
assert queue.get() != os.getpid()
size = torch.cuda.device_count()
context = multiprocessing.get_context("spawn")
workers = [context.Process(target=worker, args=(rank, size)) for rank in range(size)]
for each in workers:
    each.start()
for each in workers:
    each.join()
    assert each.exitcode == 0 and not each.is_alive()
"""


def test_a_script_that_starts_a_process_for_each_rank(script):
    passes(script(PROCESSES.format("rank")))
    fails(script(PROCESSES.format(0)), "data", "duplicated_data")
    one = PROCESSES.format("rank").replace("range(size)", "range(1)")
    with pytest.raises(gp.WorkerError, match="starts 1 worker, but this run has 2 ranks"):
        gp.check_training(script(one))


def test_a_script_that_is_written_for_gpus(script):
    text = """
card = int(os.environ["LOCAL_RANK"])
torch.cuda.set_device(card)
dist.init_process_group("nccl", device_id=torch.device("cuda", card))
forward = torch.nn.Linear.forward
torch.nn.Linear.forward = lambda self, x: forward(self, x.cuda()) + torch.ones(2, device="cuda")
loop(dist.get_rank(), dist.get_world_size(), device=card, device_ids=[card])
"""
    assert "ran on the CPU and gloo" in " ".join(passes(script(text)).notes)
    assert not passes(program()).notes
    with pytest.raises(gp.WorkerError, match="needs a real GPU"):
        gp.check_training(script("torch.cuda.get_device_properties(0)"))


def test_a_script_that_refuses_one_rank(script):
    text = 'assert sys.argv[1] != "1"\ndist.init_process_group("gloo")\nloop(dist.get_rank(), 2)'
    with pytest.raises(gp.WorkerError, match="against="):
        gp.check_training(script(text))


def test_ranks_that_never_form_a_group():
    def alone(ctx):
        model = nn.Linear(8, 8)
        update(model, torch.optim.AdamW(model.parameters()), reconstruct(model, own_part(ctx, 0)))

    fails(alone, "setup", "no_process_group")


def test_uneven_inputs_are_refused():
    def step(model, optimizer, loss):
        with model.join():
            update(model, optimizer, loss)

    with pytest.raises(gp.HealthCheckError, match=r"without join\(\)"):
        gp.check_training(program(step=step))


def test_a_step_that_only_one_rank_makes_is_no_time_out():
    def step(model, optimizer, loss):
        loss.backward()
        if dist.get_rank() == 0:
            optimizer.step()

    with pytest.raises(gp.WorkerError, match="Rank 0 has made an update that rank 1 has not"):
        gp.check_training(program(step=step, steps=9))


def reduced_by_hand(order, model):
    params = dict(model.named_parameters())
    for name in order(params):
        dist.all_reduce(params[name].grad)
        params[name].grad /= dist.get_world_size()


def test_gradients_that_are_reduced_in_the_order_of_a_set(monkeypatch):
    def build():
        return nn.Sequential(*(nn.Linear(8, 8, bias=False) for _ in range(8)))

    def train(ctx, order):
        join(ctx)
        model = build()
        for param in model.parameters():
            dist.broadcast(param.data, 0)
        reconstruct(model, own_part(ctx, 0)).backward()
        reduced_by_hand(order, model)
        torch.optim.SGD(model.parameters(), 0.1).step()

    def wrapper(model):
        return gp.Setup(model, after_backward=lambda model: reduced_by_hand(set, model))

    monkeypatch.delitem(os.environ, "PYTHONHASHSEED", raising=False)
    passes(lambda ctx: train(ctx, sorted))
    fails(lambda ctx: train(ctx, set), "grad")
    with pytest.raises(gp.ParityError):
        gp.check_parity(build, wrapper, torch.optim.AdamW, torch.randn(8, 8))
    monkeypatch.setenv("PYTHONHASHSEED", "0")
    passes(lambda ctx: train(ctx, set))
