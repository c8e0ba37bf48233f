#ifdef __x86_64__
#include "kernels/prelude.h"

BEGIN_TARGET("avx2,fma,bmi")
#define TIER avx2
#define TIER_LANES 8
#define TIER_REGISTERS 16
#define TIER_AVX2_INTRINSICS
#include "kernels/tier.h"
END_TARGET
#endif
