#ifdef __x86_64__
#include "kernels/prelude.h"

BEGIN_TARGET("avx2,fma,bmi,avx512f,avx512bw,avx512dq,avx512vl")
#define TIER_AVX512_INTRINSICS
#define TIER avx512
#define TIER_LANES 16
#define TIER_REGISTERS 32
#include "kernels/tier.h"
END_TARGET
#endif
