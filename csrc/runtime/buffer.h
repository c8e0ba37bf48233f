// Tensors on pooled memory, and notes attached to that memory.
#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/core/grad_mode.h>

#include <memory>

namespace mkldnn_ext {

using at::Tensor;

// The dispatch key of the fallback in layout/. It sits above autograd and autocast, and torch itself never sets it.
constexpr auto kKey = c10::DispatchKey::DeferredInit;

// Operators on a tagged tensor go through the fallback. Tagged are all MKLDNN tensors, and dense ones whose values are
// deferred or whose channels-last order was our choice.
void tag(const Tensor& tensor);
void untag(const Tensor& tensor);
inline bool is_tagged(const Tensor& tensor) { return tensor.key_set().has(kKey); }

// An uninitialised tensor whose strides leave no gaps.
Tensor pooled(at::IntArrayRef sizes, at::IntArrayRef strides, at::ScalarType dtype);
Tensor pooled(at::IntArrayRef sizes, at::ScalarType dtype);

// Something known about a pooled tensor's contents. It is closed as soon as anyone asks for a writable pointer.
struct Note {
  virtual ~Note() = default;
  // A deferred note stands in for contents that have not been written yet; `close` writes them.
  virtual bool deferred() const { return false; }
  virtual void close(void* /*data*/) const {}
  virtual bool reads(const c10::StorageImpl*) const { return false; }
};

// Replaces the tensor's note, without closing the old one.
void set_note(const Tensor& tensor, std::shared_ptr<const Note> note);
std::shared_ptr<const Note> note_of(const Tensor& tensor);
bool is_pooled(const Tensor& tensor);

// Write out deferred contents: of one tensor; of all that are computed from `tensor`; of all that this thread made.
void settle(const Tensor& tensor);
void settle_readers_of(const Tensor& tensor);
void settle_all();

}  // namespace mkldnn_ext
