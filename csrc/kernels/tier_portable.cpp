#include "kernels/prelude.h"

#define TIER portable
#define TIER_LANES 4
#ifdef __aarch64__
#define TIER_REGISTERS 32
#else
#define TIER_REGISTERS 16
#endif
#include "kernels/tier.h"
