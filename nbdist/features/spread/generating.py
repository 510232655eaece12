"""`generate` runs on every rank, and the first rank's decisions are final.

A way of decoding that is not named here gets the first rank's logits, and ranks that still part
are caught by the comparison of their inputs.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map
from transformers import Cache, LogitsProcessorList, StoppingCriteriaList

from nbdist.features.spread import inputs
from nbdist.group.models.random_states import random_states, set_random_states

# mypy: disable-error-code="misc"


class Generation:
    """A mixin, which `modules.convert` puts before the model's own class."""

    def generate(self: Any, *args: Any, **kwargs: Any) -> Any:
        pipeline = self.spread_pipeline
        with pipeline.call("generate", self) as call:
            configured = kwargs.get("generation_config") or self.generation_config
            call.settings = inputs.describe(configured.to_diff_dict() | kwargs)
            call.settings.pop("transformers_version", None)
            ours = super().generate(*args, **kwargs)
            fields = dict(ours) if isinstance(ours, dict) else {"": ours}
            final = tree_map(lambda it: None if isinstance(it, Cache) else it, fields)
            device = fields.get("sequences", ours).device
            final, states = call.connection.broadcast(
                pipeline.first, "result", (final, random_states(device)), device
            )
            set_random_states(states, device)
        if not isinstance(ours, dict):
            return final[""]
        for name, value in final.items():
            if value is not None:
                ours[name] = value
        return ours

    def _sample(
        self: Any, input_ids: Tensor, logits_processor: Any, stopping_criteria: Any, **kwargs: Any
    ) -> Any:
        """One message for each token: the first rank sends it once it knows whether to stop."""
        pipeline = self.spread_pipeline
        call, is_first = pipeline.current, pipeline.rank == pipeline.first
        stops: list[bool] = []
        unfinished = set(range(len(input_ids)))

        def follow(ids: Tensor, scores: Tensor) -> Tensor:
            tokens, stops[:] = call.connection.receive(pipeline.first, "token")
            # A finished row has the padding token, which the vocabulary may lack.
            chosen = torch.tensor(tokens, device=scores.device).clamp(0, scores.shape[-1] - 1)
            return torch.full_like(scores, -torch.inf).scatter_(1, chosen[:, None], 0.0)

        class FinalCriteria(StoppingCriteriaList):
            def __call__(self, ids: Any, scores: Any, **options: Any) -> Any:
                done = super().__call__(ids, scores, **options)
                if is_first:
                    stops[:] = done.tolist()
                    choice = ids[:, -1].tolist(), stops
                    call.connection.send(call.connection.others, "token", choice)
                unfinished.difference_update(row for row, stop in enumerate(stops) if stop)
                call.is_finished = not unfinished
                return torch.tensor(stops, device=ids.device)

        processors = logits_processor
        if not is_first:
            processors = LogitsProcessorList([*filter(_may_have_effects, processors), follow])
        with _sharing_tokens(self):
            return super()._sample(
                input_ids, processors, FinalCriteria(stopping_criteria), **kwargs
            )

    def _has_unfinished_sequences(self: Any, *args: Any, **kwargs: Any) -> bool:
        """On MPS, transformers would run one more step before it looks."""
        unfinished = super()._has_unfinished_sequences(*args, **kwargs)
        return unfinished and not self.spread_pipeline.current.is_finished

    def _beam_search(self: Any, *args: Any, **kwargs: Any) -> Any:
        with _sharing_tokens(self):
            return super()._beam_search(*args, **kwargs)

    def _get_running_beams_for_next_iteration(self: Any, *args: Any, **kwargs: Any) -> Any:
        beams = super()._get_running_beams_for_next_iteration(*args, **kwargs)
        return self._final("beams", beams, beams[0].device)

    def _beam_search_has_unfinished_sequences(self: Any, *args: Any, **kwargs: Any) -> Any:
        goes_on = bool(super()._beam_search_has_unfinished_sequences(*args, **kwargs))
        return self._final("decision to stop", goes_on)

    def _final(self: Any, subject: str, *value: Any) -> Any:
        pipeline = self.spread_pipeline
        return pipeline.current.connection.broadcast(pipeline.first, subject, *value)

    def _valid_auto_compile_criteria(self, *args: Any, **kwargs: Any) -> bool:
        return False


def _may_have_effects(processor: Any) -> bool:
    """transformers' own only change the scores, unless they call the model, as guidance does."""
    return not type(processor).__module__.startswith("transformers.") or hasattr(processor, "model")


@contextlib.contextmanager
def _sharing_tokens(model: Any) -> Iterator[None]:
    """The other ranks' logits then decide nothing, so they skip the head, which is large."""
    pipeline, head = model.spread_pipeline, model.get_output_embeddings()
    with contextlib.ExitStack() as stack:
        stack.callback(vars(pipeline.current).update, shares_tokens=False, is_finished=False)
        pipeline.current.shares_tokens = True
        is_plain = type(head) is torch.nn.Linear and "forward" not in vars(head)
        if is_plain and pipeline.rank != pipeline.first:
            stack.callback(vars(head).pop, "forward", None)
            vars(head)["forward"] = lambda it: it.new_zeros(*it.shape[:-1], head.out_features)
        yield
