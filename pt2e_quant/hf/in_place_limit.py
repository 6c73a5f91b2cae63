"""How many tokens a model takes. Past that, its own code fails with an error about shapes, or answers badly."""

from functools import partial
from typing import Any

from torch import Tensor, nn
from transformers import Cache, PreTrainedModel

from pt2e_quant.base.errors import QuantizationError
from pt2e_quant.hf.tracing import stated_limit
from pt2e_quant.parts.serving import parts_of


def limit_of(model: Any) -> int | None:
    """A table of positions that has a row for padding counts from the row after it."""
    limit, tokens = stated_limit(model), _token_table(model)
    for table in model.modules():
        if isinstance(table, nn.Embedding) and table is not tokens and table.num_embeddings == limit:
            return table.num_embeddings - (0 if table.padding_idx is None else table.padding_idx + 1)
    return limit


def enforce(model: nn.Module) -> None:
    """Make the innermost quantized models of text check their inputs."""
    for each in model.modules():
        table, inner = _token_table(each), list(each.modules())[1:]
        if table and not any(map(_token_table, inner)) and parts_of(each) and (limit := limit_of(each)):
            # Some callers go straight to `forward`, where no hook runs, but the modules around the table see the text.
            for module in (each, *(around for around in inner if table in around.modules())):
                module.register_forward_pre_hook(partial(require_fit, limit), with_kwargs=True)


def _token_table(model: nn.Module) -> nn.Embedding | None:
    try:
        table = model.get_input_embeddings() if isinstance(model, PreTrainedModel) else None
    except (NotImplementedError, AttributeError):
        return None
    return table if isinstance(table, nn.Embedding) else None


def require_fit(limit: int, _: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    past = max((each.get_seq_length() for each in kwargs.values() if isinstance(each, Cache)), default=0)
    for given in (*args[:1], kwargs.get("input_ids"), kwargs.get("inputs_embeds")):
        if isinstance(given, Tensor) and given.dim() > 1:
            length = given.shape[1 if given.is_floating_point() else -1] + past
            if length > limit:
                raise QuantizationError(
                    f"The text has {length} tokens, but the model's context holds {limit}. Shorten it, or call the "
                    "tokenizer with truncation=True."
                )
