"""The x86 backend."""

from pathlib import Path
from typing import Any

from pt2e_quant.decoding.cache import ATTENTION_KERNELS
from pt2e_quant.decoding.rotary import fuse_rotations
from pt2e_quant.flow.lower import Backend
from pt2e_quant.graph.state import RUNNERS, TIMERS
from pt2e_quant.kernels.x86 import build, entry_points, library, schemas
from pt2e_quant.kernels.x86.ops import x86
from pt2e_quant.lowering import gelu, layout
from pt2e_quant.lowering.x86 import (
    attention,
    batch_norm,
    between_layers,
    cache,
    constants,
    copies,
    course,
    decoding,
    embedding,
    images,
    int8_gemm,
    linear_conv,
    merging,
    operands,
    packaging,
    projections,
    prologue,
    recurrent,
    rows,
    runner,
    stacks,
    timing,
)
from pt2e_quant.qdq.write import use_own_token_scales
from pt2e_quant.quantizers import X86Quantizer


def _link() -> tuple[Path, dict[Any, str]]:
    folder = build.build()
    declarations = {getattr(x86, name).default: entry_points.declaration(name) for name in schemas.ARGUMENTS}
    return folder / f"lib{build.static_library_name(folder)}.a", declarations


BACKEND = Backend(
    X86Quantizer,
    rules=(
        *linear_conv.RULES,
        recurrent.RULE,
        embedding.RULE,
        *stacks.RULES,
        batch_norm.RULE,
        *attention.RULES,
        *images.RULES,
        *between_layers.RULES,
    ),
    before=(
        operands.require_kernels,
        operands.make_bytes_unsigned,
        gelu.respell_gelus,
        layout.protect_strides,
        rows.move_rows_before_linears,
    ),
    after=(
        between_layers.lower_dequantizes,
        layout.cancel_permutes,
        constants.fold_constants,
        projections.quantize_parts,
        attention.read_heads_in_place,
        fuse_rotations,
        merging.merge_sibling_linears,
        prologue.PROLOGUES.fuse,
        rows.read_rows_in_place,
        prologue.lower_norms,
        attention.allow_rounding,
        copies.lower_copies,
        layout.cancel_permutes,
        operands.drop_idle_ops,
        use_own_token_scales,
        int8_gemm.own_derived_weights,
    ),
    require=lambda device: library.instruction_set(),
    namespace=schemas.NAMESPACE,
    link=_link,
    before_packaging=course.SHORTCUTS,
    package=packaging.recorded_package,
    ceiling=library.byte_multiply_ceiling,
    decoder=decoding.Steps,
)
ATTENTION_KERNELS[schemas.NAMESPACE] = cache.CachedAttention
RUNNERS[schemas.NAMESPACE] = runner.Runner
TIMERS[schemas.NAMESPACE] = timing.time_steps
