#include "layout/mirror.h"

#include <atomic>
#include <mutex>

#include "layout/bridge.h"

namespace mkldnn_ext {
namespace {

Tensor memory_of(const Tensor& tensor) {
  const at::NoGradGuard no_grad;
  return tensor.is_mkldnn() ? unwrap(tensor) : tensor;
}

// One side of a mirror: a region of a root tensor, seen with the original's sizes.
struct Side {
  WeakTensor root;
  c10::weak_intrusive_ptr<c10::StorageImpl> storage;
  at::DimVector sizes, strides;
  int64_t offset;

  Side(const Tensor& tensor, const Tensor& region)
      : root(root_of(tensor)),
        storage(region.storage().getWeakStorageImpl()),
        sizes(region.sizes()),
        strides(region.strides()),
        offset(region.storage_offset()) {}

  Tensor region(const Tensor& memory) const { return memory.as_strided(sizes, strides, offset); }
};

using Mirror = std::array<Side, 2>;

std::mutex mutex;
std::vector<std::shared_ptr<const Mirror>> mirrors;
std::atomic<bool> any{false};

std::vector<std::shared_ptr<const Mirror>> live_mirrors() {
  const std::lock_guard lock(mutex);
  std::erase_if(mirrors,
                [](const auto& mirror) { return (*mirror)[0].storage.expired() || (*mirror)[1].storage.expired(); });
  any = !mirrors.empty();
  return mirrors;
}

void spread(const Tensor& written, const Mirror* arrived_by) {
  const Tensor memory = memory_of(written);
  for (const auto& mirror : live_mirrors()) {
    for (int i = 0; i < 2 && mirror.get() != arrived_by; i++) {
      const Side &from = (*mirror)[i], &to = (*mirror)[1 - i];
      if (from.storage._unsafe_get_target() != memory.storage().unsafeGetStorageImpl()) continue;
      const Tensor source = from.root.lock(), target = to.root.lock();
      if (!target.defined() || memory_of(target).storage().unsafeGetStorageImpl() != to.storage._unsafe_get_target())
        continue;
      // A write through a detached alias changes values only.
      const bool tracked = source.defined() && source.is_same(root_of(written));
      const at::AutoGradMode mode(tracked && at::GradMode::is_enabled());
      const Write write(target);
      settle_readers_of(write.dense());
      const Tensor values = !tracked ? memory : source.is_mkldnn() ? unwrap(source) : source;
      to.region(write.dense()).copy_(from.region(values));
      write.commit();
      spread(target, mirror.get());
    }
  }
}

}  // namespace

void link_mirror(const Tensor& original, const Tensor& copy) {
  const Tensor region = memory_of(original);
  auto mirror = std::make_shared<const Mirror>(
      Mirror{Side(original, region), Side(copy, memory_of(copy).detach().view(region.sizes()))});
  if (any) live_mirrors();
  const std::lock_guard lock(mutex);
  mirrors.push_back(std::move(mirror));
  any = true;
}

bool is_mirrored(const Tensor& dense) {
  const auto holds = [&](const Side& side) {
    return side.storage._unsafe_get_target() == dense.storage().unsafeGetStorageImpl();
  };
  return any && std::ranges::any_of(live_mirrors(), [&](const auto& mirror) {
           return std::ranges::any_of(*mirror, holds) &&
                  std::ranges::all_of(*mirror, [](const Side& side) { return side.root.lock().defined(); });
         });
}

void update_mirrors(const Tensor& written) {
  if (any &&
      (written.is_mkldnn() ? !is_stock_owned(written) : written.has_storage() && written.layout() == at::kStrided)) {
    spread(written, nullptr);
  }
}

}  // namespace mkldnn_ext
