// The bridge between MKLDNN tensors and dense ones. An MKLDNN tensor of ours is a handle on dense memory. It carries
// its own autograd history, joined to the dense graph by nodes that only change the handle, so hooks and
// autograd.grad work on it as on any tensor. Call all of this with the fallback's key excluded.
#pragma once

#include "runtime/buffer.h"

namespace mkldnn_ext {

bool has_mkldnn_dtype(const Tensor& tensor);

// Each shares its argument's memory and version counter, and continues its history. Only for a tensor that stock's
// kernels made does `unwrap` copy.
Tensor wrap(const Tensor& dense);
Tensor unwrap(const Tensor& mkldnn);

// Moves a tensor that stock's kernels made onto dense memory, so that views of it can exist.
void adopt(const Tensor& mkldnn);
bool is_stock_owned(const Tensor& mkldnn);

// An MKLDNN tensor that stock's kernels can read: the argument, or a copy of it.
Tensor readable_by_stock(const Tensor& mkldnn);

// Records that `view` is a view of `parent`, so that a write to either reaches the other's history.
void link_view(const Tensor& view, const Tensor& parent);
void unlink_view(const Tensor& view);

// The tensor that `tensor`, dense or MKLDNN, is a view of; otherwise itself.
Tensor root_of(const Tensor& tensor);

// A write to a dense or MKLDNN tensor: modify `dense()`, then commit.
class Write {
 public:
  explicit Write(const Tensor& target);
  const Tensor& dense() const { return dense_; }
  void commit() const;

 private:
  Tensor target_, root_, root_dense_, dense_;
  const void* history_ = nullptr;
};

// Gives `mkldnn` and its relatives the history of `dense`, which came from `unwrap` and has been written since.
void return_written(const Tensor& mkldnn, const Tensor& dense);

// A reference that keeps neither a dense nor an MKLDNN tensor's memory alive.
class WeakTensor {
 public:
  explicit WeakTensor(const Tensor& tensor);
  Tensor lock() const;
  struct Cell;

 private:
  c10::weak_intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl> dense_;
  std::shared_ptr<Cell> cell_;
};

}  // namespace mkldnn_ext
