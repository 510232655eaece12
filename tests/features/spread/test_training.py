"""Training and saving a spread model give what one machine would have."""

import pytest

from tests.support.spread_cells import Cells


def test_a_loop_with_clipping_a_scaler_and_checkpointing_trains_as_on_one_card(ranks):
    ranks.run("""
        def train(model):
            model.train().gradient_checkpointing_enable()
            optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
            scaler, norms = torch.amp.GradScaler("cpu"), []
            for step in range(3):
                scaler.scale(model(**batch(model, labels=True)).loss).backward()
                last = model.transformer.h[3].ln_1.weight
                if step == 1 and last.grad is not None:  # An overflow on one rank only.
                    last.grad[0] = torch.inf
                scaler.unscale_(optimizer)
                gradients = [it.grad for it in model.parameters() if it.grad is not None]
                norms.append(torch.nn.utils.get_total_norm(gradients))
                norms.append(torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5))
                scaler.step(optimizer), scaler.update(), optimizer.zero_grad()
            return norms, scaler.get_scale(), optimizer.state_dict()["state"]

        models = pair(saved("gpt2"))
        assert same(models, train)[1] == 2**15
        same_weights(*models)
        assert models[1].lm_head.weight is models[1].transformer.wte.weight
    """)


def test_a_rank_with_nothing_to_train_takes_part(ranks):
    ranks.run("""
        for layers in [0], [3]:
            options = dict(target_modules=["q_proj"], layers_to_transform=layers)
            models = with_lora(pair(saved("llama")), **options)
            same_gradients(models)
            same(models, lambda it: torch.nn.utils.clip_grad_norm_(it.parameters(), 1.0))
    """)


def test_gradients_of_reused_keys_and_of_each_layers_input_cross_a_cut(ranks):
    ranks.run("""
        models = pair(saved("gemma4_text"), shares=[3, 1])
        same_tokens(models)
        for model in models:
            model.gradient_checkpointing_enable()
        same_gradients(models)
        for model in models:
            model.disable_input_require_grads()
            model.requires_grad_(False).model.embed_tokens_per_layer.requires_grad_()
        same_gradients(models)
    """)

    assert "use_reentrant=False" in ranks.fail("""
        models[1].gradient_checkpointing_enable({"use_reentrant": True})
        same_gradients(models)
    """)


def test_a_scaler_on_only_one_rank_is_refused_before_any_step(ranks):
    error = ranks.fail("""
        model = nbdist.spread(saved("llama"))
        scaler = torch.amp.GradScaler("cpu", enabled=rank == 0)
        scaler.scale(model(**batch(model, labels=True)).loss).backward()
    """)

    assert "scaled by 65536 on rank 0, but by 1 on rank 1" in error


def test_saved_models_and_adapters_are_whole(ranks):
    ranks.run("""
        from safetensors.torch import load_file
        models = pair(saved("mixtral", "20KB", "sharded"), shares=[0, 1])
        for model, folder in zip(models, ["spread-whole", "spread-saved"]):
            model.save_pretrained(folder, is_main_process=rank == 0)
        assert_close(*(load_file(f"spread-{it}/model.safetensors") for it in ("whole", "saved")))
        for model in models:  # Shards must not be hidden by the single file of an earlier save.
            model.lm_head.weight.data *= 2
        models[1].save_pretrained("spread-saved", max_shard_size="20KB")
        same_weights(models[0], AutoModelForCausalLM.from_pretrained("spread-saved"))

        whole, tuned = with_lora(pair(saved("llama")), modules_to_save=["norm"])
        tuned.save_pretrained("spread-adapter")
        bases = pair(saved("llama"))
        loaded = [peft.PeftModel.from_pretrained(it, "spread-adapter") for it in bases]
        for model in [*loaded, tuned.merge_and_unload()]:
            same([whole, model], lambda it: it(**batch(it)).logits, atol=1e-4, rtol=1e-4)
    """)


def test_4_bit_weights_generate_train_and_save(ranks):
    ranks.run("""
        config = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
        folder = saved("llama", name="wide", hidden_size=64, intermediate_size=64, head_dim=16)
        models = pair(folder, quantization_config=config)
        same(models, lambda it: it.num_parameters())
        models[1].save_pretrained("spread-4-bit")
        same_tokens([pair(folder, quantization_config=config)[0], nbdist.spread("spread-4-bit")])
        same_gradients(with_lora(map(peft.prepare_model_for_kbit_training, models)))
    """)


@pytest.mark.parametrize("tuning", ["with_lora([load()])[0]", "load()"])
def test_trainer_gives_one_machines_weights_and_its_checkpoints_resume_anywhere(remote, tuning):
    with Cells(remote) as ranks:
        ranks.run(
            f"""
            import shutil
            shutil.rmtree("spread-runs", ignore_errors=True)
            load = lambda: nbdist.spread(saved("llama"))
            build = lambda: {tuning}
            whole = trained(build(), "spread-runs/whole")
            """,
            "--solo",
        )
        ranks.run('same_weights(whole, trained(build(), "spread-runs/spread"), **ROUNDING)')
        ranks.run("""
            for source in "spread", "whole":
                checkpoint = f"spread-runs/{source}/checkpoint-2"
                resumed = trained(build(), "spread-runs/again", checkpoint)
                same_weights(whole, resumed, **ROUNDING)
        """)
        ranks.run(
            """
            resumed = trained(build(), "spread-runs/alone", "spread-runs/spread/checkpoint-2")
            same_weights(whole, resumed, **ROUNDING)
            """,
            "--solo --ranks 0",
        )
        assert not list(remote.workers[1].folder.glob("spread-runs/spread/*/*.safetensors"))
        assert "--together" in ranks.fail('trained(build(), "spread-runs/no")', flags="")
