#include "deferred/unwritten.h"

#include <c10/util/Exception.h>
#include <c10/util/ScopeExit.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <bit>
#include <vector>

namespace mkldnn_ext {
namespace {

// One small file, mapped many times in a row.
std::shared_ptr<void> map_ones(std::size_t bytes) {
  const auto check = [&](bool succeeded) {
    TORCH_CHECK_WITH(OutOfMemoryError, succeeded, "torch_mkldnn_ext: can't allocate memory: mapping ", bytes,
                     " bytes failed with errno ", errno);
  };
  constexpr std::size_t kBlock = 64 << 10, kMostMappings = 256;  // the block is a multiple of any page size
  const std::size_t length = std::max(std::bit_ceil(bytes) / kMostMappings, kBlock);
  const std::size_t size = (bytes + length - 1) / length * length;
  const int file = memfd_create("torch_mkldnn_ext", MFD_CLOEXEC);
  check(file >= 0);
  const auto closes = c10::make_scope_exit([&] { close(file); });
  const std::vector<unsigned char> ones(kBlock, 0xff);
  for (std::size_t at = 0; at < length; at += kBlock) check(write(file, ones.data(), kBlock) == ssize_t{kBlock});

  void* const base = mmap(nullptr, size, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  check(base != MAP_FAILED);
  std::shared_ptr<void> memory(base, [size](void* pages) { munmap(pages, size); });
  for (std::size_t at = 0; at < size; at += length) {
    check(mmap(static_cast<char*>(base) + at, length, PROT_READ, MAP_SHARED | MAP_FIXED, file, 0) != MAP_FAILED);
  }
  return memory;
}

}  // namespace

std::shared_ptr<void> unwritten_memory(std::size_t bytes) {
  // One for each thread, which needs no lock. It at least doubles, so that a storage seldom keeps an old one mapped.
  thread_local std::shared_ptr<void> memory;
  thread_local std::size_t size = 0;
  if (bytes > size) {
    const std::size_t wanted = std::max(bytes, 2 * size);
    memory = map_ones(wanted);
    size = wanted;
  }
  return memory;
}

}  // namespace mkldnn_ext
