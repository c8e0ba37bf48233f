#include "runtime/buffer.h"

#include <ATen/EmptyTensor.h>
#include <c10/core/CPUAllocator.h>
#include <c10/util/strides.h>

#include <mutex>

#include "runtime/pool.h"

namespace mkldnn_ext {
namespace {

struct Buffer {
  explicit Buffer(size_t size) : bytes(size), data(pool::allocate(size)) {}
  ~Buffer() { pool::release(data, bytes); }

  const size_t bytes;
  void* const data;
  std::mutex mutex;
  std::shared_ptr<const Note> note;
};

void delete_buffer(void* buffer) { delete static_cast<Buffer*>(buffer); }

Buffer* buffer_of(c10::StorageImpl* storage) {
  return storage->_mutable_data_ptr_no_checks().cast_context<Buffer>(&delete_buffer);
}

Buffer* buffer_of(const Tensor& tensor) {
  c10::StorageImpl* storage = tensor.unsafeGetTensorImpl()->unsafe_storage().unsafeGetStorageImpl();
  return storage ? buffer_of(storage) : nullptr;
}

std::shared_ptr<const Note> note_in(Buffer* buffer) {
  if (!buffer) return nullptr;
  const std::lock_guard lock(buffer->mutex);
  return buffer->note;
}

// Also the storage's materializer, so that code which bypasses the dispatcher sees true values too.
void close_note(c10::StorageImpl* storage) {
  Buffer* buffer = buffer_of(storage);
  if (!buffer) return;
  const std::lock_guard lock(buffer->mutex);
  if (buffer->note) buffer->note->close(buffer->data);
  buffer->note = nullptr;
}

thread_local std::vector<c10::weak_intrusive_ptr<c10::StorageImpl>> deferred_storages;

template <class Predicate>
void settle_if(Predicate predicate) {
  for (size_t i = deferred_storages.size(); i-- > 0;) {
    const auto storage = deferred_storages[i].lock();
    const auto note = storage ? note_in(buffer_of(storage.get())) : nullptr;
    if (note && note->deferred()) {
      if (!predicate(*note)) continue;
      close_note(storage.get());
    }
    deferred_storages.erase(deferred_storages.begin() + i);
  }
}

struct KeyAccess : c10::TensorImpl {
  static c10::DispatchKeySet& of(const Tensor& tensor) { return tensor.unsafeGetTensorImpl()->*&KeyAccess::key_set_; }
};

}  // namespace

void tag(const Tensor& tensor) { KeyAccess::of(tensor) = tensor.key_set().add(kKey); }

void untag(const Tensor& tensor) { KeyAccess::of(tensor) = tensor.key_set().remove(kKey); }

Tensor pooled(at::IntArrayRef sizes, at::IntArrayRef strides, at::ScalarType dtype) {
  const size_t bytes = at::detail::computeStorageNbytesContiguous(sizes, c10::elementSize(dtype));
  auto* buffer = new Buffer(bytes);
  c10::Storage storage(c10::Storage::use_byte_size_t(), bytes, {buffer->data, buffer, &delete_buffer, at::kCPU},
                       c10::GetCPUAllocator(), /*resizable=*/true);
  Tensor tensor = at::detail::make_tensor<c10::TensorImpl>(
      std::move(storage), c10::DispatchKeySet(c10::DispatchKey::CPU), c10::scalarTypeToTypeMeta(dtype));
  tensor.unsafeGetTensorImpl()->set_sizes_and_strides(sizes, strides);
  return tensor;
}

Tensor pooled(at::IntArrayRef sizes, at::ScalarType dtype) {
  return pooled(sizes, c10::contiguous_strides(sizes), dtype);
}

bool is_pooled(const Tensor& tensor) { return buffer_of(tensor) != nullptr; }

void set_note(const Tensor& tensor, std::shared_ptr<const Note> note) {
  c10::StorageImpl* storage = tensor.storage().unsafeGetStorageImpl();
  if (note && note->deferred()) {
    settle_if([](const Note&) { return false; });  // forgets the dead
    deferred_storages.push_back(tensor.storage().getWeakStorageImpl());
    tag(tensor);
  }
  if (note && !storage->has_materializer()) storage->set_materializer(&close_note);
  Buffer* buffer = buffer_of(storage);
  const std::lock_guard lock(buffer->mutex);
  buffer->note.swap(note);
}

std::shared_ptr<const Note> note_of(const Tensor& tensor) { return note_in(buffer_of(tensor)); }

void settle(const Tensor& tensor) {
  const auto note = note_of(tensor);
  if (note && note->deferred()) close_note(tensor.storage().unsafeGetStorageImpl());
}

void settle_readers_of(const Tensor& tensor) {
  const c10::StorageImpl* storage = tensor.unsafeGetTensorImpl()->unsafe_storage().unsafeGetStorageImpl();
  settle_if([&](const Note& note) { return note.reads(storage); });
}

void settle_all() {
  settle_if([](const Note&) { return true; });
}

}  // namespace mkldnn_ext
