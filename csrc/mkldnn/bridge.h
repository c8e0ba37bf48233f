// The bridge between MKLDNN tensors and dense ones. An MKLDNN tensor of ours is a handle on a dense tensor, which may
// be lazy. It carries its own autograd history, joined to the dense graph by nodes that only change the handle, so
// hooks and autograd.grad work on it as on any tensor. kRouteKey must be excluded during every call here.
#pragma once

#include "lazy/keys.h"

namespace mkldnn_ext {

bool has_mkldnn_dtype(const Tensor& tensor);

// The result of each shares its argument's memory and version counter, and continues its history. `unwrap` copies only
// if the tensor is stock-owned.
Tensor wrap(const Tensor& dense);
Tensor unwrap(const Tensor& mkldnn);

// Wraps an operator's new result, on whose memory order nobody can rely yet. It becomes contiguous, as MKLDNN tensors
// appear to be.
Tensor wrap_result(const Tensor& dense);

// Wraps an output of a model, which other tensors may alias. A write to any of them reaches the history of all.
Tensor wrap_output(const Tensor& dense);

// Whether stock's kernels made the tensor, so that its values lie in oneDNN's memory and not in a dense tensor.
bool is_stock_owned(const Tensor& mkldnn);

// Moves the values of a stock-owned tensor into a dense tensor, so that views of it can exist.
void move_to_dense_memory(const Tensor& mkldnn);

// Returns an MKLDNN tensor that stock's kernels can read: the argument, or a copy of it.
Tensor readable_by_stock(const Tensor& mkldnn);

// Records that `view` is a view of `parent`, so that a write to either reaches the other's history.
void link_view(const Tensor& view, const Tensor& parent);
void unlink_view(const Tensor& view);

// Whether two dense tensors lie on one storage, or on forced views of it.
bool shares_values(const Tensor& a, const Tensor& b);

// A write to an MKLDNN tensor: modify `dense()`, then commit.
class MkldnnWrite {
 public:
  explicit MkldnnWrite(const Tensor& target);
  const Tensor& dense() const { return dense_; }
  void commit() const;

 private:
  Tensor target_;
  Tensor root_;                        // the MKLDNN tensor of which `target_` is a view, or else `target_`
  Tensor root_dense_;                  // `root_`, unwrapped
  Tensor dense_;                       // the view of `root_dense_` that corresponds to `target_`
  const void* node_before_ = nullptr;  // the root's grad_fn before the write
};

// These two are for a `dense` that came from unwrap(mkldnn), and has been written since.

// Brings the new values to `mkldnn`, after a write that autograd knows nothing of.
void publish_values(const Tensor& mkldnn, const Tensor& dense);

// Brings the new values and any new history to `mkldnn`, its base and its views.
void publish_write(const Tensor& mkldnn, const Tensor& dense);

}  // namespace mkldnn_ext
