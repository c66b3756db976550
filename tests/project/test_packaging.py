"""The package works away from its checkout, and declares what it uses."""

import ast
import os
import re
import subprocess
import sys
from importlib.metadata import distributions
from pathlib import Path

import pytest

pytestmark = pytest.mark.cpu_only

ROOT = Path(__file__).parents[2]
SOURCES = sorted(ROOT.glob("src/gradparity/**/*.py"))
MAIN_JOB = """
import torch, gradparity as gp
from torch.distributed.fsdp import fully_shard

report = gp.check_parity(
    lambda: torch.nn.Linear(4, 4), fully_shard, torch.optim.AdamW, torch.randn(8, 4)
)
report.save("report.html")
print(gp.__file__, report, sep="\\n")
"""
SCRIPT = """
import torch, torch.distributed as dist

dist.init_process_group("gloo")
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 4))
optimizer = torch.optim.AdamW(model.parameters())
for batch in torch.randn(2, 8, 4, generator=torch.Generator().manual_seed(0)):
    model(batch[dist.get_rank() :: dist.get_world_size()]).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
"""


def pip(*arguments):
    offline = ["--no-deps", "--no-index", "--no-build-isolation"]
    subprocess.run([sys.executable, "-m", "pip", *arguments, "--quiet", *offline], check=True)


def wheel(folder):
    pip("wheel", ROOT, "--wheel-dir", folder)
    return next(folder.glob("gradparity-*.whl"))


def git_url(folder):
    if not (ROOT / ".git").exists():
        pytest.skip("this is not a git checkout")
    return f"git+{ROOT.as_uri()}"


@pytest.mark.parametrize("source", [wheel, git_url])
def test_installed_elsewhere_the_library_and_the_command_run_a_check(source, tmp_path):
    site = tmp_path / "site"
    pip("install", source(tmp_path), "--target", site)
    env = {**os.environ, "PYTHONPATH": str(site)}
    said = subprocess.check_output([sys.executable, "-c", MAIN_JOB], cwd=tmp_path, env=env)
    assert said.decode().splitlines()[:2] == [
        str(site / "gradparity" / "__init__.py"),
        "Parity holds over 3 steps.",
    ]
    assert (site / "gradparity" / "py.typed").exists()
    (tmp_path / "train.py").write_text(SCRIPT)
    said = subprocess.check_output([site / "bin" / "gradparity", "train.py"], cwd=tmp_path, env=env)
    assert said.decode().startswith("Parity holds over 2 steps.")


def imports(file):
    for node in ast.walk(ast.parse(file.read_bytes())):
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            yield from (prefix + alias.name for alias in node.names)


def test_the_declared_dependencies_are_those_that_are_used(tmp_path):
    [built] = distributions(name="gradparity", path=[str(wheel(tmp_path))])
    used = {name.partition(".")[0] for file in SOURCES for name in imports(file)}
    hosts = {"pytest", "IPython"}  # imported only when they are what is running
    declared = {re.match(r"\w+", line)[0] for line in built.requires if "extra" not in line}
    assert used - sys.stdlib_module_names - hosts - {"gradparity"} == declared


def test_private_modules_of_torch_are_imported_in_compat_alone():
    """ruff does the same for private attributes."""
    places = {
        file.parent.name if file.parent.name == "compat" else file.stem.lstrip("_")
        for file in SOURCES
        if any(name.startswith("torch.") and "._" in name for name in imports(file))
    }
    assert places == {"compat"}
