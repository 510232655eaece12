"""A PC that leaves costs no step, and the others finish with one PC's numbers."""

import pytest

from tests.support.accumulation import OWN_LOOP, TRAINER
from tests.support.together import on_each
from tests.support.waiting import START_SECONDS

SAME = "torch.testing.assert_close(state(), alone, rtol=1e-4, atol=1e-5)"
# Its gradients for step 2 reach rank 1, and never rank 2.
DIE_WHILE_SENDING = """
from nbdist.features.together.accumulation.lockstep import Lockstep
send = Lockstep._send
def half_send(self, ranks, held):
    if held.header.topic == "step 2":
        send(self, [1], held); time.sleep(0.3); os._exit(7)
    send(self, ranks, held)
Lockstep._send = half_send
"""


@pytest.mark.timeout(3 * START_SECONDS)
def test_the_first_rank_dies_while_sending_and_comes_back(notebook):
    notebook.run("%dist_init -n 3 --device cpu", START_SECONDS)
    notebook.run(f"%%distributed --solo\n{OWN_LOOP}\nbuild(); train(); alone = state()", 120)
    notebook.on_ranks(DIE_WHILE_SENDING, "--ranks 0")

    cell = notebook.on_ranks(f"build(); train(each=lambda: time.sleep(0.02)); {SAME}")

    assert "Went on without rank 0" in cell.text and "finished on ranks 1-2" in cell.text
    notebook.run(f"%%distributed --ranks 0\n{OWN_LOOP}\nbuild()", 120)
    assert "The weights differed, so rank 0" in notebook.on_ranks("train(1)").text
    assert len(set(on_each(notebook, "(fingerprint(), scheduler.last_epoch)", (0, 1, 2)))) == 1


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
