#ifdef __x86_64__
#include "kernels/prelude.h"

#pragma GCC push_options
// An emulated build keeps this tier's vector width and blocking but no special instruction, to test it on any CPU.
#ifndef MKLDNN_EXT_EMULATE_AVX512
#pragma GCC target("avx2,fma,avx512f,avx512bw,avx512dq,avx512vl")
#define TIER_AVX512_INTRINSICS
#endif
#define TIER avx512
#define TIER_LANES 16
#define TIER_REGISTERS 32
#include "kernels/tier.h"
#pragma GCC pop_options
#endif
