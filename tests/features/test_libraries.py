"""The cells of docs/libraries.md, with the real libraries, on hosts that share no disk."""

import re
from pathlib import Path

import pytest

from tests.support import simulated_cuda
from tests.support.notebook import Notebook
from tests.support.workers import SUM, init_line, joined, lan

IMPORT_SECONDS = 400  # transformers, on a busy machine.
pytestmark = [pytest.mark.slow, pytest.mark.timeout(IMPORT_SECONDS)]

PAGE = (Path(__file__).parents[2] / "docs" / "libraries.md").read_text(encoding="utf-8")
CELLS = {
    section.partition("\n")[0]: re.findall(r"```python\n(.*?)```", section, re.DOTALL)
    for section in PAGE.split("\n## ")
}
(SHARE,), *_ = CELLS.values()
APART = "training a separate model"
ALIKE = ["pcs", pytest.param("cards", marks=pytest.mark.gpu)]

TOOLS = """
from tests.support.libraries import preload; preload("transformers.trainer", "peft", "lightning")
import itertools, time
from torch.optim.optimizer import register_optimizer_step_post_hook

def weights_of(model):
    return torch.cat([it.detach().cpu().flatten() for it in model.parameters()])

def agreed(model):
    everyones = [None] * world_size
    dist.all_gather_object(everyones, weights_of(model))
    assert all(torch.equal(it, everyones[0]) for it in everyones), "The ranks' weights differ."
    return everyones[0]

def hang_in_step(number):
    steps = itertools.count(1)
    def hang(*_):
        if next(steps) == number:
            hook.remove()
            print("\\nhanging", flush=True)
            time.sleep(600)
    hook = register_optimizer_step_post_hook(hang)
"""


def prepared(notebook):
    notebook.run(SHARE)
    notebook.run(f"%%distributed\n{TOOLS}", IMPORT_SECONDS)
    return notebook


@pytest.fixture(scope="module")
def pcs(tmp_path_factory):
    with lan(tmp_path_factory.mktemp("lan"), init="%dist_init --remote 2 --device cpu") as notebook:
        assert notebook.started.error is None, notebook.started.traceback
        yield prepared(notebook)


@pytest.fixture(scope="module")
def cards(tmp_path_factory):
    """Not the shared cluster: the libraries open every card that they see."""
    with Notebook(tmp_path_factory.mktemp("cards"), env=simulated_cuda.environment(2)) as notebook:
        notebook.run("%dist_init -n 2 -g 0,1")
        yield prepared(notebook)


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    """Rank 0 is on the CPU, and rank 1 on a card."""
    folder = tmp_path_factory.mktemp("mixed")
    cpu = {"arguments": ["--rank", "0", "--device", "cpu"]}
    card = {"arguments": ["--rank", "1"], "env": simulated_cuda.environment(1)}
    with (
        Notebook(folder / "laptop") as notebook,
        joined(notebook, init_line(2), folder, cpu, card) as (*_, started),
    ):
        assert started.error is None, started.traceback
        notebook.on_ranks("assert device.type == ['cpu', 'cuda'][rank]")
        yield prepared(notebook)


@pytest.fixture(params=[*ALIKE, pytest.param("mixed", marks=pytest.mark.gpu)])
def cluster(request):
    return request.getfixturevalue(request.param)


def run(notebook, code):
    cell = notebook.run(code, IMPORT_SECONDS)
    assert APART not in cell.text and "made in a solo cell" not in cell.text, cell.text
    return cell


def refusal(notebook, code):
    text = notebook.fail(f"%%distributed\n{code}")
    assert "Traceback" not in text, text
    return text


def stop_in_step(notebook, number, code):
    cell = notebook.begin(f"%%distributed\nif rank == 1: hang_in_step({number})\n{code}")
    cell.wait_for_text("hanging")
    cell.stop().settle()
    assert cell.error == "KeyboardInterrupt", cell.traceback
    assert "exit" not in (cell.text + cell.traceback).lower()


def test_trainer(cluster):
    train, resume = CELLS["Trainer"]
    run(cluster, train)
    cluster.on_ranks("early = agreed(trainer.model); assert trainer.args.world_size == 2")
    cluster.on_ranks("assert trainer.model.device == device")
    run(cluster, resume)
    cluster.on_ranks(
        "resumed = agreed(trainer.model); assert not torch.equal(resumed, early)\n"
        "trainer = make_trainer('runs/unbroken', steps=8); trainer.train()\n"
        "torch.testing.assert_close(agreed(trainer.model), resumed)"
    )
    again = "trainer = make_trainer('runs/stopped', steps=8); trainer.train({})"
    stop_in_step(cluster, 3, again.format(""))
    cluster.on_ranks(again.format("resume_from_checkpoint=True"))
    cluster.on_ranks("torch.testing.assert_close(agreed(trainer.model), resumed)")


def test_every_rank_ends_with_the_best_model(pcs):
    run(pcs, CELLS["Trainer"][0].replace("runs/trainer", "runs/first"))
    pcs.on_ranks(
        "trainer = make_trainer('runs/best', steps=6)\n"
        "trainer.args.greater_is_better = True  # So that the first checkpoint is the best.\n"
        "trainer.train()\n"
        "assert trainer.state.best_model_checkpoint.endswith('checkpoint-2')\n"
        "short = make_trainer('runs/short', steps=2); short.train()\n"
        "torch.testing.assert_close(agreed(trainer.model), agreed(short.model))"
    )


def test_lightning(cluster):
    train, resume = CELLS["Lightning"]
    run(cluster, train)
    cluster.on_ranks("early = agreed(model); assert model.trainer.global_step == 8")
    run(cluster, resume)
    cluster.on_ranks(
        "resumed = agreed(model); assert not torch.equal(resumed, early)\n"
        "torch.testing.assert_close(agreed(fit(4, 'runs/lightning-unbroken')), resumed)"
    )
    stop_in_step(cluster, 6, "fit(4, 'runs/lightning-stopped')")
    cluster.on_ranks(
        "model = fit(4, 'runs/lightning-stopped', 'runs/lightning-stopped/last.ckpt')\n"
        "torch.testing.assert_close(agreed(model), resumed)"
    )


BEST = """
class Scored(Regression):
    def on_train_epoch_end(self):
        self.log("badness", abs(self.current_epoch - 1.0))
        if self.current_epoch == 1:
            global best
            best = weights_of(self)

    def test_step(self, batch):
        pass

def scored_trainer(epochs):
    global keeper
    keeper = L.pytorch.callbacks.ModelCheckpoint(FOLDER, monitor="badness", save_last=True)
    return L.Trainer(
        strategy="ddp", accelerator="cpu", devices=1, num_nodes=2, max_epochs=epochs,
        callbacks=[keeper], logger=False, default_root_dir=os.path.abspath("runs/root"),
    )

rows = DataLoader(TensorDataset(torch.eye(4), torch.ones(4, 1)))
scored, fitter = Scored(), scored_trainer(3)
fitter.fit(scored, rows)
fitter = scored_trainer(4)
fitter.fit(scored, rows, ckpt_path=os.path.join(FOLDER or "runs/root/checkpoints", "last.ckpt"))
assert not torch.equal(agreed(scored), best)
fitter.test(scored, rows, ckpt_path="best")
assert torch.equal(agreed(scored), best)
assert torch.equal(weights_of(Scored.load_from_checkpoint(keeper.best_model_path)), best)
assert os.path.abspath(fitter.ckpt_path).startswith(os.getcwd()), "It read another PC's disk."
"""


@pytest.mark.parametrize("folder", ["runs/scored", None])
def test_lightning_loads_the_best_checkpoint_from_each_pcs_own_folder(pcs, folder):
    run(pcs, CELLS["Lightning"][0].replace("model = fit(epochs=2)", ""))
    assert "dirpath has changed" not in run(pcs, f"%%distributed\nFOLDER = {folder!r}{BEST}").text


def test_lightning_with_the_wrong_layout_is_told_the_right_one(pcs):
    run(pcs, "%%distributed\nimport lightning as L, pytorch_lightning\nfrom unittest import mock")
    right = 'pass strategy="ddp", devices=1, num_nodes=2'
    for wrong in (
        "L.Trainer(strategy='ddp')",
        "L.Trainer(strategy='ddp_notebook', num_nodes=2)",
        "L.Trainer(strategy='ddp_spawn', devices=2)",
        "L.Fabric(strategy='ddp')",
        "pytorch_lightning.Trainer(devices=4)",
        "with mock.patch('torch.multiprocessing.get_all_start_methods', lambda: ['spawn']):\n"
        "    L.Trainer(strategy='ddp_notebook')  # As on Windows.",
    ):
        assert f"{right}." in refusal(pcs, wrong)
    on_a_mac = (
        "with mock.patch('torch.backends.mps.is_available', lambda: True), mock.patch.object(\n"
        "    L.pytorch.accelerators.MPSAccelerator, 'is_available', lambda: True\n"
        "): L.Trainer(strategy='ddp', devices=1, num_nodes=2, {})"
    )
    assert f'{right}, accelerator="cpu"' in refusal(pcs, on_a_mac.format(""))
    pcs.on_ranks(on_a_mac.format("accelerator='cpu'"))
    assert "invalid strategy name" in pcs.fail("%%distributed\nL.Trainer(strategy='dpp')")


@pytest.mark.gpu
def test_float16_is_refused_where_only_some_ranks_scale_the_loss(mixed):
    lightning = CELLS["Lightning"][0].removeprefix("%%distributed\n")
    run(mixed, "%%distributed\nimport lightning, accelerate")
    text = refusal(mixed, lightning.replace('strategy="ddp"', 'precision="16-mixed"'))
    assert "not on rank 0" in text and "bfloat16" in text
    forget = "accelerate.state.AcceleratorState._reset_state()"
    mixed.on_ranks(forget)
    half = "accelerate.Accelerator(mixed_precision='fp16' if rank else 'no')"
    assert "not on rank 0" in refusal(mixed, f"{half}.prepare(torch.nn.Linear(2, 2))")
    mixed.on_ranks(forget)


def test_accelerate(cluster):
    train, resume = CELLS["Accelerate"]
    run(cluster, train)
    cluster.on_ranks("assert accelerator.num_processes == 2 and len(loader) == 4")
    cluster.on_ranks(
        "rows = accelerator.gather(torch.full((2, 3), rank + 1.0, device=device))\n"
        "assert rows.tolist() == [[1] * 3] * 2 + [[2] * 3] * 2"
    )
    cluster.on_ranks("train_an_epoch(); unbroken = agreed(model)")
    run(cluster, resume)
    cluster.on_ranks("torch.testing.assert_close(agreed(model), unbroken)")
    stop_in_step(cluster, 2, "train_an_epoch()")
    cluster.on_ranks(
        "accelerator.load_state('runs/accelerate'); train_an_epoch()\n"
        "torch.testing.assert_close(agreed(model), unbroken)"
    )


# A trial's last digits depend on its kind of device.
@pytest.mark.parametrize("cluster", ALIKE, indirect=True)
def test_a_solo_sweep_gives_each_trial_its_own_score(cluster):
    run(cluster, CELLS["Trainer"][0].replace("runs/trainer", "runs/before"))
    cluster.on_ranks("before = agreed(trainer.model)")
    solo, mapped = CELLS["One trial on each rank"]
    run(cluster, solo)
    cluster.run("%dist_pull score")
    run(cluster, mapped)
    cluster.run("assert score == scores[:2] and len(set(scores)) == 3, (score, scores)")
    cluster.run("%dist_map trial [0.001] --ranks 0\nassert results == score[1:]")
    cluster.on_ranks(
        "assert trainer.accelerator.num_processes == 2; trainer.evaluate()\n"
        "trainer = make_trainer('runs/after'); trainer.train()\n"
        "torch.testing.assert_close(agreed(trainer.model), before)"
    )


def test_a_sharded_model_loads_on_the_ranks_and_on_the_laptop(pcs):
    on_ranks, on_laptop = CELLS["FSDP2 and distributed checkpoints"]
    run(pcs, on_ranks)
    pcs.on_ranks(
        "saved = sharded.weight.full_tensor().detach()\n"
        "assert torch.equal(restored.weight.full_tensor(), saved)"
    )
    run(pcs, on_laptop)
    pcs.run("%dist_pull saved --ranks 0\nassert torch.equal(whole.weight, saved)")


def test_tensorboard_reads_both_ranks_on_the_laptop(pcs):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    run(pcs, *CELLS["TensorBoard"])
    for rank in range(2):
        events = EventAccumulator(str(pcs.folder / f"runs/board/rank{rank}")).Reload()
        losses = [event.value for event in events.Scalars("loss")]
        assert losses == pytest.approx([(rank + 1) / step for step in range(1, 11)])


def test_lightning_alone_and_in_a_script(pcs):
    train = CELLS["Lightning"][0].replace("runs/lightning", "runs/script")
    source = train.removeprefix("%%distributed\n").replace("device.type", "'cpu'")
    script = f"import torch\n{source}print('steps:', model.trainer.global_step)"
    (pcs.folder / "fit.py").write_text(script)
    assert "steps: 8" in run(pcs, "%dist_run fit.py").text
    alone = train.replace("runs/script", "runs/alone")
    run(pcs, alone.replace("%%distributed", "%%distributed --solo --ranks 1"))
    pcs.on_ranks("assert model.trainer.global_step == 16", "--ranks 1")
    assert (pcs.folder / "runs/alone/last.ckpt").exists()


def test_ranks_that_would_train_apart_say_so(pcs):
    run(pcs, CELLS["Lightning"][0].replace("runs/lightning", "runs/joined"))
    plain = (
        "L.Trainer(max_steps=2, logger=False, enable_checkpointing=False)"
        ".fit(Regression(), DataLoader([(torch.ones(4), torch.ones(1))]))"
    )
    text = pcs.on_ranks(plain).text  # Lightning's progress bar wraps the lines.
    assert APART in text and 'strategy="ddp", devices=1, num_nodes=2' in text
    assert APART not in pcs.on_ranks(plain, "--solo").text

    run(pcs, CELLS["Accelerate"][0].replace("runs/accelerate", "runs/joined-too"))
    cell = pcs.begin("%%distributed --ranks 0\nprepare()").wait()
    assert cell.error == "RemoteError" and "add --solo" in cell.text
    pcs.on_ranks("accelerator, model, optimizer, loader = prepare()", "--solo")
    text = pcs.on_ranks("accelerator.free_memory(); train_an_epoch()").text
    assert "`accelerator` was made in a solo cell" in text and APART in text
    assert pcs.on_ranks(SUM).lines == ["[ranks 0-1] 3"]


def test_a_shared_folders_own_calls_do_not_pass_for_gradients(pcs):
    cell = pcs.on_ranks(
        "for _ in torch.utils.data.DistributedSampler(range(2)):\n"
        "    dist.barrier()\n"
        "    torch.optim.SGD([torch.zeros(1)]).step()"
    )
    assert APART in cell.text


def test_libraries_follow_a_cluster_that_shrinks(pcs):
    """The last, as it takes a rank away."""
    run(pcs, CELLS["Accelerate"][0].replace("runs/accelerate", "runs/pair"))
    pcs.run("%dist_remove 0")
    pcs.on_ranks(
        "accelerator, model, optimizer, loader = prepare(); train_an_epoch()\n"
        "assert accelerator.is_main_process and len(loader) == 8"
    )
