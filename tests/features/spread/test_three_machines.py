"""Two simulated cards and a PC that has none, with a hub on loopback. One cluster serves all."""

import json

import pytest

from tests.support import simulated_cuda
from tests.support.mock_hub import mock_hub
from tests.support.notebook import Notebook
from tests.support.spread_cells import Cells
from tests.support.waiting import START_SECONDS
from tests.support.workers import init_line, joined

pytestmark = pytest.mark.slow
CARDS = "--together --ranks 0-1"
PLAIN_EXPERTS = "experts_implementation='eager'"  # The others need a real card.
# Without its kernels for real cards, bitsandbytes uses those written in torch.
SETUP = """
import sys, unittest.mock
sys.modules["bitsandbytes.backends.cuda.ops"] = unittest.mock.Mock()
from tests.support.spread import *
"""


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    folder = tmp_path_factory.mktemp("spread")
    with mock_hub(folder / "hub") as (address, fetched):
        hub = {"HF_ENDPOINT": address, "HF_HOME": str(folder / "home"), "HF_HUB_OFFLINE": "0"}
        hub["USE_HUB_KERNELS"] = "0"
        init = init_line(1, "-n 2 -g 0,1 --backend zmq")
        with (
            Notebook(folder / "laptop", env=simulated_cuda.environment(2) | hub) as notebook,
            joined(notebook, init, folder, {"env": hub, "arguments": ["--procs", "1"]}) as started,
        ):
            assert started[-1].error is None, started[-1].traceback
            notebook.patience = START_SECONDS  # Its cells import transformers, and train.
            notebook.on_ranks(SETUP)
            cells = Cells(notebook)
            cells.hub, cells.fetched = folder / "hub/tiny/model", fetched
            yield cells


@pytest.mark.parametrize(
    "family",
    ["llama", "qwen3", "mistral", "gemma3_text", "gemma4_text", "phi3", "gpt2", "mixtral"],
)
def test_each_family_runs_on_two_cards_and_a_cpu(cluster, family):
    cluster.run(f"check_family({family!r}, device, shares=[1, 2, 1], {PLAIN_EXPERTS})")


def test_a_cpu_takes_no_layer_while_the_cards_have_room(cluster):
    assert "rank 2 holds 0" in cluster.run("check_family('llama', device)").text


def test_each_machine_downloads_only_its_own_files(cluster):
    cluster.run(f"saved('mixtral', '20KB', {str(cluster.hub)!r})", "--ranks 0")

    cluster.run(f"""
        options = dict(token=str(rank), cache_dir=f"cache{{rank}}", {PLAIN_EXPERTS})
        whole = AutoModelForCausalLM.from_pretrained({str(cluster.hub)!r}, **options).to(device)
        same_tokens([whole, nbdist.spread("tiny/model", shares=[2, 1, 1], **options)])
        del whole
    """)

    files = json.loads((cluster.hub / "model.safetensors.index.json").read_text())["weight_map"]
    for rank, layers in enumerate(["01", "2", "3"]):
        needed = {it for key, it in files.items() if "layers" not in key or key[13] in layers}
        fetched = {it for it in cluster.fetched[str(rank)] if it.endswith(".safetensors")}
        assert fetched == needed < set(files.values())


def test_a_model_that_fits_no_single_card_runs_and_one_that_fits_nowhere_is_not_fetched(cluster):
    cluster.run(
        f"""
        folder = saved("qwen3", name="deep", num_hidden_layers=20, vocab_size=2000)
        tokens = same_tokens([AutoModelForCausalLM.from_pretrained(folder)] * 2)
        import gc; gc.collect()
        used = torch.cuda.simulated.used_bytes()
        torch.cuda.simulated.limit_bytes(used + [800_000, 1_000_000][rank])
        model = nbdist.spread(folder).to(device)
        assert model.model.embed_tokens.weight.is_cpu and model.device == device
        assert torch.equal(same_tokens([model] * 2).cpu(), tokens)
        del model; gc.collect()  # Or a later collection would make room.
        torch.cuda.simulated.limit_bytes(torch.cuda.simulated.used_bytes() + 300_000)
        saved("mixtral", "20KB", {str(cluster.hub)!r}) if rank == 0 else None
        """,
        CARDS,
    )

    try:
        error = cluster.fail("nbdist.spread('tiny/model', token='late', cache_dir='late')", CARDS)
    finally:
        cluster.run("torch.cuda.simulated.limit_bytes()", CARDS)

    assert "does not fit" in error and "It would fit with dtype=torch.float16." in error
    assert cluster.fetched["late"] == {"config.json"}


def test_float16_training_with_a_scaler_works_on_cards(cluster):
    cluster.run(
        """
        def train(model):
            optimizer, scaler = torch.optim.SGD(model.parameters(), 0.1), torch.amp.GradScaler()
            for step in range(3):
                with torch.autocast("cuda", torch.float16):
                    loss = model(**batch(model, labels=True)).loss
                scaler.scale(loss).backward()
                scaler.step(optimizer), scaler.update(), optimizer.zero_grad()
            return loss, scaler.get_scale()

        models = with_lora(pair(saved("llama"), device))
        same(models, train)
        same_weights(*models)
        """,
        CARDS,
    )


def test_trainer_tunes_all_weights_or_4_bit_ones_on_cards(cluster):
    cluster.run(
        """
        torch.compiler.set_stance("force_eager")  # bitsandbytes would compile its kernels.
        config = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
        folder = saved("llama", name="wide", hidden_size=64, intermediate_size=64, head_dim=16)

        def builds():
            packed = nbdist.spread(folder, quantization_config=config)
            assert packed.is_loaded_in_4bit and packed.device == device
            yield with_lora([peft.prepare_model_for_kbit_training(packed)])[0]
            yield nbdist.spread(folder)

        wholes = [two_steps(it, f"whole-{rank}") for it in builds()]
        """,
        "--solo --ranks 0-1",
    )

    cluster.run(
        """
        for at, (whole, model) in enumerate(zip(wholes, builds())):
            same_weights(whole, two_steps(model, f"run-{at}"), **ROUNDING)
            same_tokens([whole.eval(), model.eval()])
        """,
        CARDS,
    )


def test_a_rank_saves_and_resumes_a_model_that_its_memory_could_not_hold(cluster):
    cluster.run(
        f"""
        from nbdist.features.spread import saving
        saving._SHARD = "10MB"
        large = dict(hidden_size=128, intermediate_size=1024, num_hidden_layers=24)  # 150 MB.
        folder = saved("mixtral", name="large", **large)
        model = nbdist.spread(folder, shares=[1, 11], {PLAIN_EXPERTS})
        arguments = transformers.TrainingArguments("large", max_steps=1, optim="adamw_torch")
        data = [{{"input_ids": IDS[1], "labels": IDS[1]}}]
        limited = lambda: spare_memory(100 << 20 if rank == 0 else 1 << 40)
        first = transformers.Trainer(model, arguments, train_dataset=data)
        first._save_checkpoint = lambda *it, save=first._save_checkpoint: limited()(save)(*it)
        first.train()
        with limited():
            model.save_pretrained("large/final")
        for weight in held(model).values():
            weight.data.zero_()
        resumed = transformers.Trainer(model, arguments, train_dataset=data)
        with limited():
            resumed.train(resume_from_checkpoint=True)
        assert all(resumed.optimizer.state[it]["step"] == 1 for it in held(model).values())
        for folder in "large/final", "large/checkpoint-1":
            same_weights(AutoModelForCausalLM.from_pretrained(folder), model, atol=0, rtol=0)
        del model, first, resumed
        """,
        CARDS,
    )


def test_converting_a_large_embedding_takes_less_memory_than_its_file(cluster):
    cluster.run("""
        folder = saved("llama", name="wordy", vocab_size=1 << 20)  # 128 MiB, and half as loaded.
        model, peak = memory_to_load(folder, dtype=torch.bfloat16)
        if device.type == "cpu":  # A simulated card's memory is the host's too.
            assert peak < 128 << 20, peak
        same_weights(AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16), model)
        del model
    """)


def test_a_lost_rank_is_named_with_its_layers(cluster):
    cluster.run("import os; model = nbdist.spread(saved('llama'), shares=[1, 1, 2])")
    lost = "The model has lost rank 2 (", "), which held layers 2-3."

    during = cluster.fail("""
        model.model.layers[3].register_forward_hook(lambda *_: os._exit(1))
        model.generate(**batch(model))
    """)
    afterwards = cluster.fail("model.generate(**batch(model))")

    assert all(part in error for part in lost for error in (during, afterwards)), (
        during + afterwards
    )
    cluster.run("check_family('llama', device)", CARDS)
