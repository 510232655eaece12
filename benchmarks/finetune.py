"""`%%distributed --together` on a LoRA fine-tune, against the fast PC alone and torchrun.

The hosts are namespaces at 200 Mbit/s. A speed is of the steps after the second, because the first
also times the ranks. torchrun runs the same Trainer on the same hosts, without nbdist.
"""

import ast
import functools
import os
import re
import subprocess
import sys
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from statistics import fmean

from benchmarks.figures import at_least, at_most
from tests.support.workers import lan

_ROOT = str(Path(__file__).parents[1])
_MEGABITS = 200
_HOLD = 0.25
_STEPS = 10
_SMALL = {"r": 32, "lora_alpha": 32}
_LARGE = {"r": 68, "lora_alpha": 68, "target_modules": "all-linear"}
_HUGE = _LARGE | {"r": 512}


class Lab:
    def __init__(self, notebook) -> None:
        self.notebook = notebook
        self.for_torchrun: dict[str, tuple[dict, Sequence[int]]] = {}
        code = f"import sys; sys.path.append({_ROOT!r})\nfrom benchmarks.finetune_task import train"
        notebook.run(f"%%distributed\n{code}", 300)
        self.shape(_MEGABITS)

    def shape(self, megabits: float | None) -> None:
        for host in self.notebook.hosts[1:]:
            host.shape(megabits)

    def train(self, flags: str, arguments: str) -> dict:
        """Rank 0's figures, and the highest peak of any rank."""
        code = f"found = train({arguments})\nif rank == 0: print('found', found)"
        code += "\nprint('peak', found['peak'])"
        text = self.notebook.run(f"%%distributed {flags}\n{code}", 900).text
        peak = max(map(int, re.findall(r"peak (\d+)", text)))
        line = re.search(r"\d+ steps in .*", text)
        found = ast.literal_eval(re.search(r"found (.*)", text)[1])
        return found | {"line": line and line[0], "peak": peak}

    @functools.cache  # noqa: B019
    def alone(self, lora: str) -> dict:
        run = self.train("--together --ranks 0", f"{lora}, {_STEPS}, {_HOLD}")
        share = 8e-6 * run["bytes"] / _MEGABITS / run["step"]
        print(f"  One PC: {run['step']:.3f} s a step; its gradients would take {share:.1%} of that")
        return run


def _compare(lab: Lab, what: str, slowness: Sequence[int], target: float, lora=_SMALL) -> None:
    alone, hold = lab.alone(repr(lora)), f"{_HOLD} * {list(slowness)}[rank]"
    run = lab.train("--together", f"{lora}, {_STEPS}, {hold}")
    lab.for_torchrun[what] = lora, slowness
    losses = [abs(a / b - 1) for a, b in zip(run["losses"], alone["losses"], strict=True)]
    weights = max(abs(a - b) for a, b in zip(run["weights"], alone["weights"], strict=True))
    mean = 100 * abs(fmean(run["losses"]) / fmean(alone["losses"]) - 1)
    print(
        f"  {what}: {at_least(target, alone['step'] / run['step'])}; first step "
        f"{run['first']:.1f} s against {alone['first']:.1f} s\n"
        f"    Mean loss off by {at_most(1, mean, '%')}; a step's by up to {max(losses):.1e} of it; "
        f"sampled weights by {weights:.1e}\n    {run['line']}",
        flush=True,
    )


def _torchrun(lab: Lab, folder: Path) -> None:
    """All of a cluster's cases in one launch."""
    hosts = lab.notebook.hosts[1:]
    each = round(8 / len(hosts))
    env = {"PYTHONPATH": _ROOT, "GLOO_SOCKET_IFNAME": "eth0", "HF_HUB_OFFLINE": "1"}
    env = os.environ | env | {"OMP_NUM_THREADS": "1"}
    with ExitStack() as stack:
        launchers = []
        for rank, host in enumerate(hosts):
            runs = [
                (lora, 1 if max(slowness) > 3 else 4, _HOLD * slowness[rank], each)
                for lora, slowness in lab.for_torchrun.values()
            ]
            command = [sys.executable, "-m", "torch.distributed.run", f"--nnodes={len(hosts)}"]
            command += [f"--node-rank={rank}", f"--master-addr={hosts[0].address}"]
            command = host.command([*command, "-m", "benchmarks.finetune_task", repr(runs)])
            launcher = subprocess.Popen(command, cwd=folder, env=env, stdout=subprocess.PIPE)
            launchers.append(stack.enter_context(launcher))
            stack.callback(launcher.terminate)
        steps = re.findall(rb"step takes (\S+)", launchers[0].communicate(timeout=900)[0])
    for (what, (lora, _)), step in zip(lab.for_torchrun.items(), steps, strict=True):
        gain = lab.alone(repr(lora))["step"] / float(step) * each * len(hosts) / 8
        print(f"  {what}, under torchrun: {gain:.2f}x", flush=True)


def _memory(lab: Lab) -> None:
    lab.shape(None)
    alone, run = (lab.train(f"--together {it}", f"{_HUGE}, 2, 0, 4") for it in ("--ranks 0", ""))
    copies = (run["peak"] - alone["peak"]) / run["bytes"]
    what = f"{len(lab.notebook.workers)} PCs: host memory beyond one PC's"
    print(f"  {what}, in copies of the trained weights: {at_most(1, copies)}", flush=True)
    lab.shape(_MEGABITS)


CASES = {
    "equal": lambda lab: _compare(lab, "Two equal PCs", (1, 1), 1.75),
    "slower": lambda lab: _compare(lab, "A partner 3 times slower", (1, 3), 1.2),
    "slowest": lambda lab: _compare(lab, "A partner 20 times slower", (1, 20), 0.97),
    "compress": lambda lab: _compare(
        lab, "A large adapter, with --compress for nbdist", (1, 1), 1.65, _LARGE
    ),
    "size": _memory,
    "size-three": _memory,
    "three": lambda lab: _compare(lab, "Three equal PCs", (1, 1, 1), 2.3),
}
_TWO = 2, ""  # PCs and flags.
_CLUSTERS = {"compress": (2, "--compress"), "three": (3, ""), "size-three": (3, "")}


def measure(folder: Path, cases: Sequence[str]) -> None:
    from huggingface_hub import snapshot_download

    files = ["config.json", "tokenizer*.json", "model.safetensors"]
    snapshot_download("distilbert/distilgpt2", allow_patterns=files)  # The hosts have no internet.
    for number, (pcs, flags) in enumerate(dict.fromkeys([_TWO, *_CLUSTERS.values()])):
        if chosen := [case for case in cases if _CLUSTERS.get(case, _TWO) == (pcs, flags)]:
            init = f"%dist_init --remote {pcs} --device cpu --env HF_HUB_OFFLINE=1 {flags}"
            with lan(folder / str(number), init=init, pcs=pcs) as notebook:
                lab = Lab(notebook)
                for case in chosen:
                    CASES[case](lab)
                if lab.for_torchrun:
                    _torchrun(lab, folder)
