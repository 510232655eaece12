"""A PC that leaves costs no step, and the others finish with one PC's numbers."""

import psutil
import pytest

from tests.support.accumulation import OWN_LOOP, TRAINER
from tests.support.together import on_each
from tests.support.waiting import START_SECONDS, wait_for

SAME = "torch.testing.assert_close(state(), alone, rtol=1e-4, atol=1e-5)"
# Its sums for step 2 reach rank 1, and never rank 2.
DIE_WHILE_SENDING = """
from nbdist.features.together.accumulation.lockstep import Lockstep
send = Lockstep._send
def half_send(self, ranks, held):
    if held.header.topic == "the sum of step 2":
        send(self, [1], held); time.sleep(0.3); os._exit(7)
    send(self, ranks, held)
Lockstep._send = half_send
"""
# It has reported its batches of step 2, and is frozen before its sums leave.
FALL_SILENT = """
import signal
from nbdist.features.together.accumulation.lockstep import Lockstep
gather, nbdist.group.channels.SILENT_TICKS = Lockstep.gather, 4
def freezing(self, topic, *args, **kwargs):
    if rank == 0 and topic == "the sum of step 2":
        Lockstep.gather = gather
        print("frozen", flush=True); time.sleep(0.3); os.kill(os.getpid(), signal.SIGSTOP)
    return gather(self, topic, *args, **kwargs)
Lockstep.gather = freezing
"""
TRAIN = "build(nn.BatchNorm1d(16)); train(each=lambda: time.sleep(0.02))"


@pytest.mark.timeout(3 * START_SECONDS)
def test_the_first_rank_dies_while_sending_and_comes_back(notebook):
    notebook.run("%dist_init -n 3 --device cpu", START_SECONDS)
    notebook.run(f"%%distributed --solo\n{OWN_LOOP}\n{TRAIN}; alone = state()", 120)
    notebook.on_ranks(DIE_WHILE_SENDING, "--ranks 0")

    cell = notebook.on_ranks(f"{TRAIN}; {SAME}")

    assert "Went on without rank 0" in cell.text and "finished on ranks 1-2" in cell.text
    notebook.run(f"%%distributed --ranks 0\n{OWN_LOOP}\nbuild(nn.BatchNorm1d(16))", 120)
    assert "The weights differed, so rank 0" in notebook.on_ranks("train(1)").text
    assert len(set(on_each(notebook, "(fingerprint(), scheduler.last_epoch)", (0, 1, 2)))) == 1


@pytest.mark.slow
def test_training_goes_on_past_a_silent_rank_while_the_laptop_sleeps(notebook):
    notebook.run("%dist_init -n 3 --device cpu --backend zmq", START_SECONDS)
    notebook.run(f"%%distributed --solo\n{OWN_LOOP}\n{TRAIN}; alone = state()", 120)
    (pid,), laptop = on_each(notebook, "os.getpid()", [0]), psutil.Process(notebook.process.pid)
    marks = "led = nbdist.leads(); open(f'done-{rank}', 'w').close()"

    cell = notebook.begin(f"%%distributed\n{FALL_SILENT}\n{TRAIN}; {SAME}; {marks}")
    cell.wait_for_text("frozen")
    laptop.suspend()
    try:
        wait_for(lambda: len(list(notebook.folder.glob("done-*"))) == 2, "the others", 120)
    finally:
        laptop.resume()
        psutil.Process(pid).resume()

    assert cell.wait().error is None, cell.traceback
    assert "Went on without rank 0" in cell.text
    assert on_each(notebook, "led", (0, 1, 2)) == [False, True, False]
    notebook.on_ranks("train(1)")
    assert len(set(on_each(notebook, "fingerprint()", (0, 1, 2)))) == 1


@pytest.mark.slow
@pytest.mark.timeout(400)
def test_trainers_checkpoints_go_on_when_the_first_rank_dies(notebook):
    notebook.run("%dist_init -n 2 --device cpu", START_SECONDS)
    code = "trainer = make('alone'); trainer.train(); alone = result(trainer)"
    notebook.run(f"%%distributed\n{TRAINER}", 300)
    notebook.on_ranks(code, "--together --ranks 1")
    code = """
trainer = make("runs", save_strategy="steps", save_steps=2, disable_tqdm=False)
trainer.model.register_forward_hook(
    lambda *_: os._exit(7) if rank == 0 and trainer.state.global_step >= 3 else time.sleep(0.05))
trainer.train(); same(result(trainer), alone)
"""
    cell = notebook.on_ranks(code, "--together")
    assert "Went on without rank 0" in cell.text
    saved = sorted(it.parent.name for it in notebook.folder.glob("runs/*/trainer_state.json"))
    assert saved == [f"checkpoint-{it}" for it in (2, 4, 6, 8)]
