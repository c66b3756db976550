"""No run of a program harms the caller's files, or sees what another run wrote.

Every file that is put at risk is one that the test has made.
"""

import os
import shutil
import sqlite3
import subprocess
import tempfile
from contextlib import closing, suppress
from pathlib import Path

import pytest
import safetensors.torch
import torch
import torch.distributed as dist

import gradparity as gp
from kit import restricted
from kit.processes import run_python, write
from kit.programs import fails, join, mlp, own_part, passes, program, reconstruct, summed

WEEK = "a week of training"


@pytest.fixture
def project(tmp_path, monkeypatch):
    """The working directory, with an earlier run in `out`, and one that `linked` leads to."""
    for out in (tmp_path / "project" / "out", tmp_path / "elsewhere"):
        for name in ("ckpt.pt", "train.log", "step-9/weights.pt"):
            write(out / name, WEEK)
        with closing(sqlite3.connect(out / "runs.db")) as database, database:
            database.execute("create table loss (step)")
    (tmp_path / "project" / "linked").symlink_to(tmp_path / "elsewhere")
    monkeypatch.chdir(tmp_path / "project")
    before = snapshot(tmp_path)
    yield tmp_path / "project"
    after = snapshot(tmp_path)
    assert {name: after.get(name) for name in before} == before


def snapshot(folder):
    files = (path for path in folder.rglob("*") if path.is_file())
    return {path: (path.read_bytes(), path.stat().st_mode, path.stat().st_mtime) for path in files}


def doing(action):
    """A program whose first rank calls `action` once."""
    return program(result=lambda ctx, model: action() if ctx.rank == 0 else None, steps=1)


def append(path):
    with open(path, "a") as log:
        log.write("!")


def insert(path):
    with closing(sqlite3.connect(path)) as database, database:
        database.execute("insert into loss values (1)")


def through_a_second_name(path):
    os.link(path, second := path.with_name(f"second-{os.getpid()}"))
    append(second)


HARMS = {
    "torch.save": lambda out: torch.save(torch.ones(2), out / "ckpt.pt"),
    "safetensors": lambda out: safetensors.torch.save_file({"w": torch.ones(2)}, out / "ckpt.pt"),
    "append": lambda out: append(out / "train.log"),
    "truncate": lambda out: os.truncate(out / "train.log", 0),
    "chmod": lambda out: os.chmod(out / "train.log", 0o600),
    "rename": lambda out: os.rename(out / "ckpt.pt", out / "train.log"),
    "rotate": lambda out: shutil.rmtree(out / "step-9"),
    "hard link": lambda out: through_a_second_name(out / "train.log"),
    "subprocess": lambda out: subprocess.run(f"echo ! > {out}/ckpt.pt", shell=True, check=True),
}


@pytest.mark.parametrize("out", ["out", "linked", "../elsewhere"])
def test_a_relative_folder_is_private_whatever_is_done_to_it(project, out):
    def train():
        folder = Path(out)
        assert (folder / "ckpt.pt").read_text() == WEEK
        append(folder / "train.log")
        assert (folder / "train.log").read_text() == WEEK + "!"
        for name, harm in HARMS.items():
            if name != "subprocess":
                harm(folder)
        assert not (folder / "step-9").exists() and not (folder / "ckpt.pt").exists()
        (folder / "new" / "deep").mkdir(parents=True)

    passes(doing(train))
    assert not (project / out / "new").exists()


def test_a_subprocess_writes_a_private_copy(project):
    passes(doing(lambda: HARMS["subprocess"](Path("out")) and None))


@pytest.mark.cpu_only
@pytest.mark.parametrize("name", [*HARMS, "sqlite"])
def test_harm_by_an_absolute_path_is_refused_though_the_error_is_swallowed(project, name):
    harm = HARMS.get(name, lambda out: insert(out / "runs.db"))

    def swallowing():
        with suppress(Exception):
            harm(project / "linked")

    with pytest.raises(gp.HealthCheckError, match=r"elsewhere/.* was there before.*writable="):
        gp.check_training(doing(swallowing))


@pytest.mark.cpu_only
def test_a_new_file_outside_the_open_places_is_refused_unless_the_place_is_allowed():
    place = Path(__file__).with_name(f"made-by-a-test-{os.getpid()}")
    if place.is_relative_to("/tmp"):
        pytest.skip("This checkout is in the temporary folder, which is open to new files.")
    train = doing(lambda: place.mkdir(exist_ok=True) or append(place / "log"))
    try:
        with pytest.raises(gp.HealthCheckError, match=f"would create {place}"):
            gp.check_training(train)
        assert not place.exists()
        passes(train, options=gp.Options(writable=place))
        assert (place / "log").read_text() == "!!"
    finally:
        shutil.rmtree(place, ignore_errors=True)


@pytest.mark.cpu_only
def test_an_allowed_folder_is_reached_by_a_relative_path_too(tmp_path, monkeypatch):
    log, other = write(tmp_path / "logs" / "log", ""), write(tmp_path / "other", "")
    monkeypatch.chdir(tmp_path)
    passes(
        doing(lambda: append("logs/log") or append("other")), options=gp.Options(writable=["logs"])
    )
    assert (log.read_text(), other.read_text()) == ("!!", "")


def resuming(out, loses_state):
    def train(ctx):
        join(ctx)
        torch.manual_seed(0)
        model = torch.nn.parallel.DistributedDataParallel(mlp().to(ctx.device))
        optimizer, first = torch.optim.AdamW(model.parameters()), 0
        path = Path(out, "last.pt")
        path.parent.mkdir(exist_ok=True)
        if path.exists():
            first, weights, state = torch.load(path)
            model.load_state_dict(weights)
            optimizer.load_state_dict(state)
        dist.barrier()
        for step in range(first, 4):
            reconstruct(model, own_part(ctx, step).to(ctx.device)).backward()
            optimizer.step()
            optimizer.zero_grad()
            state = optimizer.state_dict()
            if loses_state and ctx.world_size > 1:
                state["state"] = {}
            if ctx.rank == 0:
                torch.save((step + 1, model.state_dict(), state), path)
            dist.barrier()

    return train


def test_restarted_ranks_find_their_own_checkpoint(project):
    passes(resuming("out", loses_state=False), restart=gp.Restart(after=2))
    fails(resuming("out", loses_state=True), "update", step=2, restart=gp.Restart(after=2))


@pytest.mark.cpu_only
def test_a_checkpoint_that_the_runs_would_share_is_refused(tmp_path):
    with pytest.raises(gp.HealthCheckError, match=r"last\.pt, which another run wrote"):
        gp.check_training(resuming(tmp_path, loses_state=True), restart=gp.Restart(after=2))


@pytest.mark.cpu_only
def test_a_script_that_saves_beside_itself(project):
    source = """
        import pathlib
        log = pathlib.Path(__file__).resolve().parent / "out" / "train.log"
        log.write_text(log.read_text().replace("week", "day"))
        """
    script = write(project / "train.py", source)
    passes(doing(lambda: gp.run_script(script)))
    write(script, "\n1 / 0")
    with pytest.raises(gp.WorkerError, match=f'File "{script}", line 2'):
        gp.check_training(lambda: gp.run_script("train.py"))


@pytest.mark.cpu_only
def test_a_data_set_is_seen_whole_also_after_a_write_into_it(project):
    for number in range(1100):
        write(project / f"{number}.txt", WEEK)
        write(project / "data" / "train" / f"{number}.txt", WEEK)

    def train():
        assert os.path.exists("7.txt") and Path("data/train/8.txt").read_text() == WEEK
        os.remove("9.txt")
        append("data/index")
        append(os.path.realpath("out") + "/train.log")
        assert len(list(Path("data").rglob("*.txt"))) == 1100
        append("data/train/8.txt")
        assert len(list(Path().rglob("*.txt"))) == 2199

    passes(doing(train))
    assert {path.read_text() for path in project.rglob("*.txt")} == {WEEK}
    assert (project / "9.txt").exists()


@pytest.mark.cpu_only
def test_a_huge_file_is_replaced_at_no_cost_but_not_copied(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with open("huge.pt", "wb") as sparse:
        sparse.truncate(100 << 30)
    passes(doing(lambda: torch.save(torch.ones(2), "huge.pt")))
    with pytest.raises(gp.HealthCheckError, match="too large to copy"):
        gp.check_training(doing(lambda: append("huge.pt")))
    assert os.path.getsize("huge.pt") == 100 << 30
    os.remove("huge.pt")


def test_a_trainer_keeps_the_checkpoint_that_it_would_rotate_away(project):
    from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments

    kept = write(project / "trainer_output" / "checkpoint-1" / "model.safetensors", WEEK)

    def train(ctx):
        rows = torch.randint(16, (12, 8), generator=torch.Generator().manual_seed(0))
        arguments = TrainingArguments(
            max_steps=3,
            save_steps=2,
            save_total_limit=1,
            per_device_train_batch_size=4 // ctx.world_size,
            use_cpu=ctx.device.type == "cpu",
            disable_tqdm=True,
        )
        config = GPT2Config(vocab_size=16, n_embd=8, n_layer=1, n_head=1, n_positions=8)
        data = [{"input_ids": row, "labels": row} for row in rows]
        Trainer(GPT2LMHeadModel(config), arguments, train_dataset=data).train()
        assert ctx.rank or os.listdir("trainer_output") == ["checkpoint-3"]

    assert gp.check_training(train, options=gp.Options(waive=["shared_randomness"])).steps == 3
    assert kept.read_text() == WEEK and os.listdir(kept.parents[1]) == ["checkpoint-1"]


@pytest.mark.cpu_only
def test_trackers_are_kept_from_real_projects_unless_the_user_says_otherwise(monkeypatch):
    monkeypatch.setenv("WANDB_MODE", "online")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", "http://127.0.0.1:9")
    monkeypatch.setenv("MLFLOW_RUN_ID", "the user's run")

    def expecting(mode):
        assert os.environ["WANDB_MODE"] == mode and os.environ["COMET_START_ONLINE"] == "0"
        assert os.environ["MLFLOW_TRACKING_URI"].startswith("file:")
        assert "MLFLOW_RUN_ID" not in os.environ

    passes(doing(lambda: expecting("disabled")))
    passes(doing(lambda: expecting("offline")), options=gp.Options(env={"WANDB_MODE": "offline"}))


@pytest.mark.cpu_only
def test_the_same_holds_where_the_kernel_cannot_hold_a_call(tmp_path):
    chosen = "not (subprocess or trainer or kernel or tracker)"
    arguments = "-m", "pytest", __file__, "-k", chosen, "-x", f"--basetemp={tmp_path / 'inner'}"
    code, output = run_python(restricted.__file__, "seccomp", *arguments, cwd=tmp_path)
    assert code == 0, output


def test_each_run_of_the_ranks_has_one_path_and_none_of_the_earlier_files(project, monkeypatch):
    """CUDA caches kernels by that path. A failure runs the ranks twice."""
    monkeypatch.setattr(tempfile, "tempdir", str(project.parent / "temporary"))
    os.mkdir(tempfile.gettempdir())
    log = write(project.parent / "logs" / "paths", "")
    summing = program(loss=summed)

    def train(ctx):
        if ctx.rank == 1:
            with open(log, "a") as paths:
                print(os.getcwd(), os.path.exists("new"), os.listdir(ctx.folder), file=paths)
            write(Path("new"), "")
            write(ctx.folder / "new", "")
        summing(ctx)

    for _ in range(2):
        fails(train, "grad", options=gp.Options(writable=[log]))
    first, *others = log.read_text().splitlines()
    assert first.endswith(" False []") and others == [first] * 3
    assert not os.listdir(tempfile.gettempdir())
