"""The x86 backend."""

from pt2e_quant.flow.lower import Backend
from pt2e_quant.lowering import layout
from pt2e_quant.lowering.x86 import (
    attention,
    batch_norm,
    between_layers,
    embedding,
    experts,
    int8_gemm,
    linear_conv,
    lookups,
    merging,
    operands,
    prologue,
    recurrent,
)
from pt2e_quant.qdq.write import use_own_token_scales
from pt2e_quant.quantizers import X86Quantizer

BACKEND = Backend(
    X86Quantizer,
    rules=(
        *linear_conv.RULES,
        recurrent.RULE,
        embedding.RULE,
        experts.RULE,
        batch_norm.RULE,
        *attention.RULES,
        *between_layers.RULES,
    ),
    before=(operands.require_kernels, operands.make_bytes_unsigned, layout.protect_strides),
    after=(
        between_layers.lower_dequantizes,
        layout.cancel_permutes,
        lookups.fold_lookups,
        merging.merge_sibling_linears,
        prologue.PROLOGUES.fuse,
        prologue.lower_norms,
        use_own_token_scales,
        int8_gemm.own_derived_weights,
    ),
)
