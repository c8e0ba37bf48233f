#ifdef __aarch64__
#include "kernels/prelude.h"

#define TIER neon
#define TIER_LANES 4
#define TIER_REGISTERS 32
#define TIER_NEON_INTRINSICS
#include "kernels/tier.h"
#endif
