"""Trainer, its subclasses and Lightning under --together, on ranks that share no disk."""

import re

import nbformat
import psutil
import pytest

from notebooks.refresh import FOLDER
from tests.support import simulated_cuda
from tests.support.accumulation import LIGHTNING, TRAINER
from tests.support.notebook import Notebook
from tests.support.together import on_each
from tests.support.workers import init_line, joined

IMPORT_SECONDS = 400  # transformers, on a busy machine.
pytestmark = [pytest.mark.slow, pytest.mark.timeout(IMPORT_SECONDS)]

SAVING = "eval_strategy='steps', eval_steps=2, save_strategy='steps', save_steps=2"


@pytest.fixture(scope="module")
def pcs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pcs")
    options = [{"arguments": ["--rank", rank, "--procs", "1"]} for rank in "01"]
    init = init_line(2, "--device cpu")
    with Notebook(folder / "laptop") as opened, joined(opened, init, folder, *options) as started:
        *opened.workers, _ = started
        run(opened, TRAINER)
        yield opened


def run(notebook, code, flags="--together"):
    return notebook.run(f"%%distributed {flags}\n{code}", IMPORT_SECONDS)


def each_alone(notebook, code):
    for rank in (0, 1):
        run(notebook, code, f"--together --ranks {rank}")


def compare(notebook, code):
    """`code` sets `found`, and writes into `folder`."""
    each_alone(notebook, f"folder = 'alone'\n{code}\nalone = found")
    cell = run(notebook, f"folder = 'shared'\n{code}\nsame(found, alone)")
    assert len(re.findall(r"\d+ steps in .* times rank \d alone", cell.text)) == 1, cell.text
    assert not re.search("repeats|Batches", cell.text), cell.text
    return cell


def files(notebook, pattern):
    return on_each(notebook, f"sorted(glob.glob({pattern!r}, recursive=True))")


def test_trainer_gives_one_pcs_logs_and_best_model_and_writes_once(pcs):
    best = "load_best_model_at_end=True, greater_is_better=True, metric_for_best_model='loss'"
    cell = compare(
        pcs,
        f"trainer = make(folder, {SAVING}, {best}, report_to='tensorboard', "
        "activation_checkpointing=True)\ntrainer.train(); trainer.save_model(folder + '/last')\n"
        "state = trainer.model.state_dict(); found = result(trainer)[0], state",
    )
    assert "[rank 0]" not in cell.text and "[rank 1]" not in cell.text, cell.text
    ours, theirs = files(pcs, "shared/**/*.*")
    assert not theirs and sum("tfevents" in it for it in ours) == 1
    plain, _ = files(pcs, "alone/checkpoint-2/*")
    assert [it.replace("shared", "alone") for it in ours if "checkpoint-2/" in it] == plain


def test_it_resumes_from_one_pc_and_one_pc_from_it(pcs):
    each_alone(pcs, f"trainer = make('one', {SAVING}); trainer.train(); alone = result(trainer)")
    run(pcs, "import shutil\nif rank: shutil.rmtree('one')")
    resume = (  # The last line of the history is of the resumed steps alone.
        f"trainer = make('two', {SAVING}); trainer.train({{!r}})\n"
        "history, weights = result(trainer)\n"
        "same((history[:-1], weights), (alone[0][:-1], alone[1]))"
    )
    run(pcs, resume.format("one/checkpoint-2"))
    run(pcs, "shutil.rmtree('two/checkpoint-8'); shutil.rmtree('two/checkpoint-6')", "--ranks 0")
    run(pcs, resume.format(True))
    run(pcs, resume.format("two/checkpoint-4"), "--together --ranks 0")


def test_a_stream_and_a_batch_that_does_not_fit_one_card(pcs):
    code = """
class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        return iter(ragged(27))

def small_card(weight):
    failures.append(1)
    if folder == "shared" and rank == 1 and len(failures) == 2:  # Halfway through backward.
        raise torch.OutOfMemoryError

trainer, failures = make(folder, Stream(), max_steps=6), []
next(it for it in trainer.model.parameters() if it.requires_grad).register_hook(small_card)
trainer.train(); found = result(trainer)
"""
    compare(pcs, code)
    assert on_each(pcs, "len(failures)")[1] >= 2


def test_one_ranks_decision_to_stop_holds_for_all(pcs):
    code = """
class Enough(TrainerCallback):
    def on_step_end(self, args, state, control, **_):
        control.should_training_stop = state.is_world_process_zero and state.global_step == 3
trainer = make(folder, callbacks=[Enough()]); trainer.train(); found = result(trainer)
"""
    assert "3 steps in" in compare(pcs, code).text


def test_a_subclass_logs_the_counts_of_all_ranks_batches(pcs):
    code = """
class Counting(Trainer):
    tokens = 0
    def compute_loss(self, model, inputs, *args, **kwargs):
        loss = super().compute_loss(model, inputs, *args, **kwargs)
        self.tokens += (inputs["labels"] >= 0).sum().item()
        self.widths.append(inputs["labels"].shape[1])
        self.log({"width": inputs["labels"].shape[1]})
        return loss

    def log(self, logs, *args):
        if "loss" in logs:
            logs |= {"tokens": self.tokens, "widest": max(self.widths)}
            self.widths.clear()
        super().log(logs, *args)

trainer = make(folder, num_train_epochs=1); trainer.__class__, trainer.widths = Counting, []
trainer.train(); found = result(trainer)
assert trainer.tokens == sum(len(it["labels"]) for it in ragged(27))
"""
    compare(pcs, code)


def test_stop_leaves_the_ranks_at_one_step(pcs):
    code = """
trainer = make("x", max_steps=10_000)
trainer.create_optimizer().register_step_post_hook(lambda *_: print("stepped", flush=True))
trainer.train()
"""
    cell = pcs.begin(f"%%distributed --together\n{code}")
    cell.wait_for_text("(?s)(stepped.*){6}")
    cell.stop().settle()
    assert cell.error == "KeyboardInterrupt", cell.traceback
    (line,) = run(pcs, "trainer.state.global_step, result(trainer)[1].sum().item()").lines
    assert line.startswith("[ranks 0-1]")


@pytest.mark.parametrize(
    ("code", "words"),
    [
        ("make('x', ragged(27 + rank))", "differ in the dataset's length"),
        ("make('x', ragged(27)[:: 1 - 2 * rank])", "other batches for step 1"),
        ("make('x', model=lora(tiny().apply(shift)))", "the frozen weights differ"),
        ("make('x', model=tiny().apply(shift))", "the weights differ between"),
    ],
)
def test_ranks_that_differ_are_refused_before_any_step(pcs, code, words):
    shift = "shift = lambda it: hasattr(it, 'weight') and it.weight.data.add_(rank)"
    assert words in pcs.fail(
        f"%%distributed --together\n{shift}\ntrainer = {code}\ntrainer.train()"
    )
    assert run(pcs, "trainer.state.global_step").lines == ["[ranks 0-1] 0"]


def test_weights_that_differ_only_by_rounding_become_the_lowest_ranks(pcs):
    build = """
model = lora(tiny())
for weight in model.parameters():
    weight.data.mul_(1 + 1e-7 * rank)
total = lambda: sum(it.double().sum().item() for it in model.parameters())
"""
    train = "make('rounding', model=model, max_steps=1).train()"
    assert "[ranks 0-1] sum" in run(pcs, f"{build}{train}; print('sum', total())").text

    run(pcs, f"{build}next(model.parameters()).data.mul_(1 + 0.01 * rank); before = total()")

    assert "weights differ" in pcs.fail(f"%%distributed --together\n{train}")
    assert run(pcs, "total() == before").lines == ["[ranks 0-1] True"]


def test_a_batch_that_logs_only_on_the_first_rank_is_named(pcs):
    code = """
class Logging(Trainer):
    def compute_loss(self, *args, **kwargs):
        if self.is_world_process_zero():
            self.log({"batch": 1})
        return super().compute_loss(*args, **kwargs)
arguments = TrainingArguments(**settings("x", max_steps=1))
Logging(tiny(), arguments, pad, train_dataset=ragged(8)).train()
"""
    assert "misses the batches of other ranks" in run(pcs, code).text


def test_four_bit_base_weights(pcs):
    code = """
tiny().save_pretrained("base")
quantized = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
base = transformers.AutoModelForCausalLM.from_pretrained("base", quantization_config=quantized)
trainer = make(folder, model=lora(base), max_steps=3); trainer.train(); found = result(trainer)
"""
    compare(pcs, code)


TOKENIZER = """
import datasets, tokenizers
words = tokenizers.Tokenizer(tokenizers.models.WordLevel({str(at): at for at in range(50)}, "0"))
words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
tokenizer = transformers.PreTrainedTokenizerFast(
    tokenizer_object=words, eos_token="2", pad_token="0")
texts = [" ".join(map(str, it["labels"])) for it in ragged(22)]
"""


def test_trls_sft_trainer_logs_the_whole_steps_metrics(pcs):
    code = """
import trl
data = datasets.Dataset.from_dict({"text": texts})
arguments = trl.SFTConfig(**settings(folder, num_train_epochs=1, eval_strategy="epoch"))
trainer = trl.SFTTrainer(lora(tiny()), arguments, None, data, data, tokenizer)
trainer.train(); found = result(trainer)
assert {"num_tokens", "entropy"} <= found[0][0].keys()
"""
    compare(pcs, TOKENIZER + code)


def test_sentence_transformers_with_in_batch_negatives(pcs):
    code = """
import sentence_transformers as st
from sentence_transformers.sentence_transformer import losses, modules
torch.manual_seed(0)
model = st.SentenceTransformer(modules=[modules.StaticEmbedding(tokenizer, embedding_dim=8)])
data = datasets.Dataset.from_dict({"anchor": texts, "positive": texts[::-1]})
arguments = st.SentenceTransformerTrainingArguments(
    **settings(folder + "-st", save_strategy="epoch"))
loss = losses.MultipleNegativesRankingLoss(model)
trainer = st.SentenceTransformerTrainer(model, arguments, data, loss=loss)
trainer.train(); found = result(trainer)
"""
    compare(pcs, TOKENIZER + code)
    assert list(map(bool, files(pcs, "shared-st/**/*.*"))) == [True, False]


def test_lightning_gives_one_pcs_logs_metrics_and_weights_and_resumes(pcs):
    run(pcs, LIGHTNING)
    text = compare(pcs, "found = fit(folder + '-pl', 2)").text
    assert "[rank 1]" not in text, text
    ours, theirs = files(pcs, "shared-pl/**/*.*")
    assert not theirs and {"best.ckpt", "metrics.csv"} <= {it.rpartition("/")[2] for it in ours}
    compare(pcs, "found = fit(folder + '-pl', 3, folder + '-pl/best.ckpt')")


FREEZE = """
import signal, unittest.mock
def freeze(trainer):
    if rank == 0 and trainer.global_step == 6 and not frozen:
        frozen.append(os.kill(os.getpid(), signal.SIGSTOP))
frozen = []
with unittest.mock.patch("nbdist.group.channels.SILENT_TICKS", 4):
    same(fit("left-pl", 2, each=freeze), alone)
"""


def test_lightning_goes_on_and_saves_on_the_next_rank_when_the_first_falls_silent(pcs):
    run(pcs, LIGHTNING)
    each_alone(pcs, "alone = fit('whole-pl', 2)")
    (pid,) = on_each(pcs, "os.getpid()", [0])

    cell = pcs.begin(f"%%distributed --together\n{FREEZE}")
    try:
        cell.wait_for_text("Went on without rank 0")
    finally:
        psutil.Process(pid).resume()

    assert cell.wait().error is None, cell.traceback
    _, theirs = files(pcs, "left-pl/**/*.*")
    assert {"best.ckpt", "metrics.csv"} <= {it.rpartition("/")[2] for it in theirs}


TINY_DISTILGPT2 = """
tokenizer.save_pretrained("distilbert/distilgpt2")
torch.manual_seed(0)
config = transformers.GPT2Config(vocab_size=50, n_embd=8, n_layer=1, n_head=1)
transformers.GPT2LMHeadModel(config).save_pretrained("distilbert/distilgpt2")
"""


def test_the_fine_tuning_notebooks_cells_on_a_tiny_model_in_a_folder_of_that_name(pcs):
    run(pcs, TOKENIZER + TINY_DISTILGPT2)
    cells = nbformat.read(FOLDER / "FineTuning.ipynb", as_version=4).cells
    sources = [it.source for it in cells if it.source.startswith("%%distributed")]

    text = "\n".join(pcs.run(source, IMPORT_SECONDS).text for source in sources)

    alone, together = re.findall(r"Loss (\S+) in", text)[:2]
    assert float(alone) == pytest.approx(float(together), abs=2e-4) and "12 steps in" in text


@pytest.mark.gpu
def test_each_rank_of_one_pc_uses_its_own_card_with_fp16(tmp_path):
    with Notebook(tmp_path, env=simulated_cuda.environment(2)) as notebook:
        notebook.run("%dist_init -n 2 -g 0,1")
        code = "trainer = make('x', fp16=True, max_steps=3); trainer.train()"
        run(notebook, f"{TRAINER}\n{code}\nalone = result(trainer)", "--together --ranks 0")
        run(notebook, f"{TRAINER}\n{code}\nassert trainer.model.device == device")
        run(
            notebook, "assert trainer.accelerator.scaler; same(result(trainer), alone)", "--ranks 0"
        )
        code = "found = fit('pl', 1, precision='16-mixed', each=check_card)"
        check = "def check_card(trainer): assert trainer.lightning_module.device == device"
        run(notebook, f"{LIGHTNING}\n{check}")
        run(notebook, f"{code}; alone = found", "--together --ranks 0")
        assert "5 steps in" in run(notebook, code).text
        run(notebook, "torch.testing.assert_close(found, alone, rtol=1e-2, atol=1e-3)", "--ranks 0")
