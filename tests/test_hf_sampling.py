"""Our loop for greedy search and sampling, against transformers' own on the same quantized model."""

from unittest import mock

import pytest
import torch
import transformers
from hf_support import VOCABULARY, prompts, tiny
from transformers import GenerationMixin

from pt2e_quant import hf

_ENDS = list(range(3, VOCABULARY, 5))  # so many that the texts end, each in its own time


@pytest.fixture(scope="module")
def model():
    return hf.quantize(tiny("llama", num_hidden_layers=1))


def traced(model, batch, **options):
    """Return all that a caller can see of one call."""
    torch.manual_seed(0)
    streamer, seen = mock.Mock(), []
    output = model.generate(
        **batch,
        **{"max_new_tokens": 20, "output_scores": True, "output_logits": True} | options,
        return_dict_in_generate=True,
        streamer=streamer,
        logits_processor=[lambda tokens, scores: seen.append(tokens) or scores],
    )
    *_, cache = output.values()
    streamed = [call.args for call in streamer.mock_calls]
    return output.sequences, output.scores, output.logits, cache.get_seq_length(), streamed, seen, torch.rand(1)


@pytest.mark.parametrize(
    "options",
    [
        {"eos_token_id": _ENDS},
        {"eos_token_id": [*_ENDS, VOCABULARY], "min_new_tokens": 6, "do_sample": True},
        {"eos_token_id": _ENDS, "min_length": 15, "suppress_tokens": [-1, 4, 9], "begin_suppress_tokens": _ENDS[1:]},
        {"stopping_criteria": [lambda tokens, scores: (tokens[:, -1] % 4 == 0) & (len(scores) > 2)]},
        {"max_new_tokens": 300, "repetition_penalty": 1.5},  # the mask grows
    ],
    ids=lambda options: "-".join(options),
)
def test_a_caller_sees_what_transformers_would_show(model, options):
    batch = prompts(9, 4, 6)
    originals = {name: getattr(GenerationMixin, name) for name in ("_sample", "_get_logits_processor")}
    with mock.patch.multiple(type(model), **originals):
        expected = traced(model, batch, **options)
    torch.testing.assert_close(traced(model, batch, **options), expected, rtol=0, atol=0)
    calls = []
    with model.register_forward_hook(lambda *_: calls.append(None)):
        torch.testing.assert_close(traced(model, batch, **options), expected, rtol=0, atol=0)
    assert len(calls) == len(expected[1])


def test_a_subclass_of_a_processor_is_called(model):
    class Forcing(transformers.SuppressTokensLogitsProcessor):
        def __call__(self, input_ids, scores):
            return scores.index_fill(1, self.suppress_tokens, torch.inf)

    assert model.generate(**prompts(3), max_new_tokens=2, logits_processor=[Forcing([7])])[0, 3:].tolist() == [7, 7]
