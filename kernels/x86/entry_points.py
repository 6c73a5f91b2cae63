"""Writes the C functions through which AOTInductor calls the ops without torch's dispatcher."""

from pt2e_quant.kernels.x86 import schemas

# For each schema type: how AOTInductor passes an argument named {0}, and how the op takes it.
_CONVENTIONS = {
    "Tensor": ("AtenTensorHandle {0}", "pq::borrow({0})"),
    "Tensor?": ("AtenTensorHandle* {0}", "pq::borrow({0})"),
    "int": ("int64_t {0}", "{0}"),
    "bool": ("int32_t {0}", "{0}"),
    "float": ("double {0}", "{0}"),
    "str": ("const char* {0}", "{0}"),
    "int[]": ("const int64_t* {0}, int64_t {0}_size", "pq::Ints({0}, {0}_size)"),
    "float[]": ("const double* {0}, int64_t {0}_size", "pq::Floats({0}, {0}_size)"),
}


def declaration(op: str) -> str:
    """Return the C declaration of an op, under the name that AOTInductor derives for it."""
    parameters = ", ".join(_CONVENTIONS[kind][0].format(name) for kind, name in schemas.parameters(op))
    return f"AOTITorchError aoti_torch_cpu_{op}({parameters}, AtenTensorHandle* result)"


def source() -> str:
    """Return the text of entry_points.inc."""
    registrations = "".join(f'  library.impl("{op}", TORCH_BOX(&pq::ops::{op}));\n' for op in schemas.ARGUMENTS)
    register = f"static void register_ops(torch::stable::detail::StableLibrary& library) {{\n{registrations}}}\n"
    return "".join(map(_definition, schemas.ARGUMENTS)) + register


def _definition(op: str) -> str:
    arguments = ", ".join(_CONVENTIONS[kind][1].format(name) for kind, name in schemas.parameters(op))
    return (
        f'extern "C" {declaration(op)} {{\n'
        f"  *result = pq::copy_handle(pq::ops::{op}({arguments}).get());\n"
        "  return AOTI_TORCH_SUCCESS;\n"
        "}\n"
    )
