// The caches and features of this CPU, declared without torch's headers.
#pragma once

#include <cstdint>

namespace mkldnn_ext {

// Returns how many floats fit in one core's L2 cache.
std::int64_t cache_floats();

// Returns how many floats the current threads can expect to keep in the L3 cache, which they share.
std::int64_t shared_cache_floats();

// Whether AMX may be used. Linux requires a process to ask for permission, and the first call does so.
bool has_amx();

// Whether vector additions have pipes of their own, which the core can feed while both of those for FMAs are busy.
bool has_adding_pipes();

}  // namespace mkldnn_ext
