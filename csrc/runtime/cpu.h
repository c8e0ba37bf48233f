// The caches and features of this CPU, declared without torch's headers.
#pragma once

#include <cstdint>

namespace mkldnn_ext {

// The floats that fit in one core's own cache.
std::int64_t cache_floats();

// The floats that the current threads can count on keeping in the cache that they share.
std::int64_t shared_cache_floats();

// Linux lets a process use it only on request, which this makes.
bool has_amx();

}  // namespace mkldnn_ext
