#ifndef __aarch64__
#include "kernels/prelude.h"

#define TIER portable
#define TIER_LANES 4
#define TIER_REGISTERS 16
#include "kernels/tier.h"
#endif
