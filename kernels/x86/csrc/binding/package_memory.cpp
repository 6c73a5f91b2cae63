// Linked only into AOTInductor packages, whose runtime copies the weights into memory from malloc. That starts 16 bytes
// into a cache line, so loads of them would straddle two. This malloc is hidden: nothing outside the package sees it.
#include "../drivers/runtime.h"

asm(".hidden malloc");

extern "C" void* malloc(size_t bytes) noexcept { return pq::aligned_memory(bytes); }
