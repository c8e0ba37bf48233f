// Every library header that a tier uses. They are read before the tier's target pragma, so that their inline functions,
// which the linker shares between tiers, are compiled for the baseline instruction set.
#pragma once

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <limits>
#include <mutex>
#include <numeric>
#include <optional>
#include <span>
#include <tuple>
#include <type_traits>
#include <utility>
#include <vector>

#ifdef __x86_64__
#include <immintrin.h>
#endif

#include "kernels/api.h"
#include "kernels/conv/planner/prices.h"
#include "kernels/conv/winograd/tiling.h"
