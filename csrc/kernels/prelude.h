// Every library header that a tier uses. They are read before the tier's target pragma, so that their inline functions,
// which the linker shares between tiers, are compiled for the baseline instruction set.
#pragma once

#include <algorithm>
#include <atomic>
#include <bit>
#include <cmath>
#include <cstring>
#include <functional>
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
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#include "kernels/api.h"
#include "kernels/conv/planner/planner.h"
#include "kernels/conv/tiling.h"

// The functions between these two are compiled for the instruction sets that are named.
#define TIER_PRAGMA(text) _Pragma(#text)
#ifdef __clang__
#define BEGIN_TARGET(sets) TIER_PRAGMA(clang attribute push(__attribute__((target(sets))), apply_to = function))
#define END_TARGET TIER_PRAGMA(clang attribute pop)
#else
#define BEGIN_TARGET(sets) TIER_PRAGMA(GCC push_options) TIER_PRAGMA(GCC target(sets))
#define END_TARGET TIER_PRAGMA(GCC pop_options)
#endif
