// The bridge between MKLDNN tensors and dense ones. An MKLDNN tensor of ours is a handle on a dense tensor, which may
// be lazy. It carries its own autograd history, joined to the dense graph by nodes that only change the handle, so
// hooks and autograd.grad work on it as on any tensor. Call all of this with the fallback's key excluded.
#pragma once

#include "lazy/keys.h"

namespace mkldnn_ext {

bool has_mkldnn_dtype(const Tensor& tensor);

// Each shares its argument's memory and version counter, and continues its history. Only for a tensor that stock's
// kernels made does `unwrap` copy.
Tensor wrap(const Tensor& dense);
Tensor unwrap(const Tensor& mkldnn);

// The same for a new result, whose order nobody can rely on yet. It becomes contiguous, as MKLDNN tensors are.
Tensor wrap_result(const Tensor& dense);

// The same for an output of a model, which other tensors may alias. A write to any of them reaches the history of all.
Tensor wrap_output(const Tensor& dense);

// Moves a tensor that stock's kernels made onto dense memory, so that views of it can exist.
void adopt(const Tensor& mkldnn);
bool is_stock_owned(const Tensor& mkldnn);

// An MKLDNN tensor that stock's kernels can read: the argument, or a copy of it.
Tensor readable_by_stock(const Tensor& mkldnn);

// Records that `view` is a view of `parent`, so that a write to either reaches the other's history.
void link_view(const Tensor& view, const Tensor& parent);
void unlink_view(const Tensor& view);

// Whether two dense tensors lie on one storage, or on forced views of it.
bool shares_values(const Tensor& a, const Tensor& b);

// Passes on a write to `dense`, which came from `unwrap`, that autograd knows nothing of.
void return_values(const Tensor& mkldnn, const Tensor& dense);

// A write to an MKLDNN tensor: modify `dense()`, then commit.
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

}  // namespace mkldnn_ext
