// Walks over expressions. One lock guards all nodes. It is held during a walk, and never while a kernel runs.
#pragma once

#include <mutex>

#include "lazy/expression.h"

namespace mkldnn_ext {

// Holds that lock, and lists the nodes that some roots reach. The constructor waits until no other thread is computing
// any of them. Null roots are ignored, and a Graph without roots is just the lock.
class Graph {
 public:
  struct Entry {
    const Expression* handle;
    int uses;               // the references from within the graph, and for a root also the caller's
    bool in_concatenation;  // it is read by a part of a concatenation, or is such a part

    ExpressionNode* operator->() const { return handle->get(); }

    // Whether a tensor or an expression outside the graph holds the node, and so may read it again.
    bool is_held_outside() const { return handle->use_count() > uses; }
  };

  explicit Graph(std::initializer_list<const Expression*> roots = {});
  explicit Graph(const Expression& root) : Graph({&root}) {}

  // Operands come before their users.
  const c10::SmallVector<Entry, 16>& entries() const { return entries_; }

  // Runs a kernel without the lock. Other threads wait for the `busy` nodes. Afterwards the entries are out of date.
  void compute(at::ArrayRef<Expression> busy, const std::function<void()>& kernel);

 private:
  void visit(const Expression& node, bool in_concatenation);

  std::unique_lock<std::mutex> lock_;
  c10::SmallVector<Entry, 16> entries_;
};

// The caller of any function below must hold a Graph that lists the nodes.

// The effort of a step, in units of one addition. These are about the instructions that each takes on AVX-512.
constexpr int kDivisionEffort = 8;
constexpr int kExponentialEffort = 24;

// What it costs to compute one element of an expression.
struct ElementCost {
  double arrays_read = 0;  // in f32 or bf16 arrays of the expression's size; a broadcast operand counts as a fraction
  double effort = 0;       // the arithmetic, in units of one addition
  int values = 0;          // the number of values in the longest of its programs
};

// The nodes in `written` count as buffers.
ElementCost cost_of(at::ArrayRef<const ExpressionNode*> roots, at::ArrayRef<const ExpressionNode*> written = {});

// Returns the same slice of channels of each root. The roots are channels-last, and reach no pending node.
c10::SmallVector<Expression, 4> slice_channels(at::ArrayRef<Expression> roots, kernels::Range channels);

// Turns the node into a buffer with its computed values. It lets go of its operands.
void become_buffer(ExpressionNode& node, Computed computed);

}  // namespace mkldnn_ext
