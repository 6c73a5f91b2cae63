"""The CUDA backend."""

from pt2e_quant.decoding.rotary import fuse_rotations
from pt2e_quant.flow.lower import Backend
from pt2e_quant.kernels.cuda import NAMESPACE
from pt2e_quant.lowering import layout
from pt2e_quant.lowering.cuda import decoding, embedding, linear_conv, merging, placement, prologue, stacks
from pt2e_quant.qdq.write import use_own_token_scales
from pt2e_quant.quantizers import CUDAQuantizer

BACKEND = Backend(
    CUDAQuantizer,
    rules=(*linear_conv.RULES, embedding.RULE, *stacks.RULES),
    before=(placement.require_one_gpu, layout.protect_strides),
    after=(
        layout.cancel_permutes,
        fuse_rotations,
        merging.merge_sibling_linears,
        prologue.fuse_prologues,
        prologue.lower_norms,
        use_own_token_scales,
    ),
    device=placement.default_device,
    require=placement.require_kernels,
    namespace=NAMESPACE,
    decoder=decoding.steps_for,
)
