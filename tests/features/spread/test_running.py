"""A spread model gives the whole model's results, or a clear error."""

import pytest

FAMILIES = ["llama", "qwen3", "mistral", "gemma3_text", "phi3", "gpt2", "mixtral", "lfm2"]
FAMILIES += ["falcon", "falcon_h1", "longcat_flash", "gemma3n_text", "gemma4_text"]


@pytest.mark.parametrize("family", FAMILIES)
def test_tokens_and_gradients_are_the_whole_models(ranks, family):
    assert "4 layers: rank 0 holds 2 (" in ranks.run(f"check_family({family!r})").text


def test_every_way_to_generate_gives_the_whole_models_result(ranks):
    ranks.run("""
        models = pair(saved("mistral"), shares=[1, 3])
        greedy = same_tokens(models)
        same_tokens(models, do_sample=True, top_k=20, num_return_sequences=2)
        same_tokens(models, do_sample=True, num_beams=2)
        same_tokens(models, use_cache=False)
        same_tokens(models, guidance_scale=2.0, repetition_penalty=1.5)
        same_tokens(models, cache_implementation="static")
        assert same_tokens(models, eos_token_id=greedy[0, 7].item())[0, -1] == 0
        same(models, lambda it: it.generate(
            torch.tensor([[5, 6, 7] * 2]), max_new_tokens=5, prompt_lookup_num_tokens=2
        ))

        def two_turns(model):
            options = dict(max_new_tokens=3, return_dict_in_generate=True, output_scores=True)
            first = model.generate(**batch(model), **options)
            mask = torch.cat([batch(model)["attention_mask"], torch.ones(2, 3).long()], 1)
            options |= dict(attention_mask=mask, cache=first.cache)
            return model.generate(first.sequences, **options).scores

        same(models, two_turns)
    """)


def test_streamers_stopping_strings_and_pipelines_work(ranks):
    ranks.run("""
        import threading
        models, words = pair(saved("llama")), tokenizer()

        def stream(model):
            streamer = transformers.TextIteratorStreamer(words, timeout=30)
            options = dict(words("ABC", return_tensors="pt"), max_new_tokens=8, streamer=streamer)
            thread = threading.Thread(target=model.generate, kwargs=options)
            thread.start()
            return "".join(streamer), thread.join()

        whole, spread = each(models, stream)
        assert spread == whole and len(whole[0]) > 6

        def complete(model):
            return transformers.pipeline("text-generation", model, tokenizer=words)(
                "ABC", max_new_tokens=8, do_sample=False, stop_strings=[stop], tokenizer=words
            )[0]["generated_text"]

        stop = whole[0][5]
        short = each(models, complete)
        assert short[0] == short[1] and short[0].endswith(stop) and len(short[0]) <= 6
    """)


def test_ranks_whose_cards_round_differently_get_one_result(ranks):
    ranks.run("""
        models = pair(saved("llama"))
        if rank == 1:  # Far more than rounding, so that its own choices would differ.
            models[1].lm_head.register_forward_hook(lambda *call: call[2] + torch.randn(64))
        same_tokens(models)
        same_tokens(models, num_beams=3)
        same(models, lambda it: it(**batch(it, labels=True))[:2])
    """)


def test_hidden_states_attentions_and_the_routers_loss_cover_all_layers(ranks):
    ranks.run("""
        models = pair(saved("mixtral"), attn_implementation="eager")
        wanted = dict(output_hidden_states=True, output_attentions=True, use_cache=False)
        assert len(same(models, lambda it: dict(it(**batch(it), **wanted)))["hidden_states"]) == 5
        same(models, lambda it: it.model(**batch(it)).last_hidden_state)
        same_gradients(models, output_router_logits=True)
    """)


def test_a_new_head_is_the_same_on_all_ranks(ranks):
    cell = ranks.run(
        """
        torch.manual_seed(rank)
        model = nbdist.spread(saved("llama"), kind=transformers.AutoModelForSequenceClassification)
        print(model(**batch(model)).logits.tolist(), model.score.weight.sum().item())
        """,
        flags="",
    )

    assert cell.lines[-1].startswith("[ranks 0-1] [[")


def test_each_mistake_gets_a_clear_error_and_the_model_works_again(ranks):
    ranks.run("models = pair(saved('llama')); model = models[1]; given = batch(model)")
    mistakes = {
        "model(given['input_ids'] + rank)": "they differ in input_ids",
        "model(**given, labels=given['input_ids'] * rank)": "they differ in labels",
        "model(inputs_embeds=torch.full((1, 3, 32), 1.0 + rank))": "they differ in inputs_embeds",
        "model.generate(**given, max_new_tokens=2 + rank)": "they differ in max_new_tokens",
        "if rank == 0: model.save_pretrained('no')": "Every rank must use a spread model",
        "model(**given) if rank else model.generate(**given)": "Every rank must use a spread model",
        "torch.save(model.state_dict(), 'no.pt')": "Call model.save_pretrained on every rank",
        "copy.deepcopy(model)": "cannot be copied",
        "with model.model.layers[3].register_forward_hook(lambda *_: 1 / 0): model(**given)": (
            "ZeroDivisionError"
        ),
        "nbdist.spread(saved('llama'), shares=[1])": "a number for each of the cell's 2 ranks",
        "nbdist.spread(saved('llama'), shares=[1, 1 + rank])": "another model, dtype or shares",
        "nbdist.spread(saved('llama'), device_map='cpu')": "drop device_map",
        "nbdist.spread(saved('llama', name=f'v{rank}', initializer_range=1 / (1 + rank)))": (
            "has other settings on rank"
        ),
        "nbdist.spread(with_one_layer_changed(1 + rank))": "see model.layers.3.mlp.up_proj.weight",
        "nbdist.spread(with_a_head(rank == 1))": "see lm_head.weight",
        "nbdist.spread(with_an_end_missing(10 * rank))": "model.safetensors is damaged",
        "model.save_pretrained('no', state_dict=model.state_dict())": "whole state_dict",
    }

    for code, error in mistakes.items():
        assert error in ranks.fail(code), code
    assert "It has layers 0-1 on rank 0" in ranks.fail("model(**given)", "--ranks 0")
    ranks.run("same_tokens(models); same_gradients(models)")


@pytest.mark.parametrize(
    ("code", "why"),
    [
        (
            "m = nbdist.spread(saved('gemma4_text'))\n"
            "kept = m(**batch(m), return_shared_kv_states=True).shared_kv_states\n"
            "kept['full_attention'][0] + 1",
            "needed elsewhere",
        ),
        (
            "m = nbdist.spread(saved('falcon'))\n"
            "m(**batch(m), output_hidden_states=True)[-1][2] + 1",
            "needed elsewhere",
        ),
        (
            "m = peft.get_peft_model(nbdist.spread(saved('llama')), peft.PrefixTuningConfig("
            "task_type='CAUSAL_LM', num_virtual_tokens=2)); m(**batch(m))",
            "prefix tuning",
        ),
        ("m = nbdist.spread(saved('rwkv')); m.generate(**batch(m))", "needed elsewhere"),
        (
            "m = nbdist.spread(saved('llama'), kind=ChangesNotes)\n"
            "m(torch.tensor(IDS), lambda notes: notes.update(new=m.norm.weight * 2))",
            "between two layers",
        ),
        (
            "nbdist.spread(saved('llama'), kind=ChangesNotes)(torch.tensor(IDS), dict.clear)",
            "between two layers",
        ),
    ],
)
def test_a_model_that_cannot_be_cut_is_refused(ranks, code, why):
    error = ranks.fail(code)

    assert "This model cannot be spread" in error and why in error


def test_the_model_works_again_after_stop(ranks):
    ranks.run("models = pair(saved('llama'))")
    cell = ranks.begin("""
        while True:
            same_tokens(models[1:] * 2)
            print("generating")
            models[1](**batch(models[1], labels=True)).loss.backward()
    """)
    cell.wait_for_text("generating")

    cell.stop().settle()

    ranks.run("same_tokens(models); same_gradients(models)")


def test_deleting_the_model_frees_it_at_once(ranks):
    ranks.run("""
        import weakref
        model = nbdist.spread(saved("llama"))
        model.generate(**batch(model), max_new_tokens=2)
        layer = weakref.ref(model.model.layers[2 * rank])
        del model
        assert layer() is None
    """)


def test_on_one_rank_it_is_from_pretrained(ranks):
    code = "assert type(nbdist.spread(saved('llama'))) is transformers.LlamaForCausalLM"

    for flags in "--ranks 1", "--solo":
        ranks.run(code, flags)
