// The structure of expressions. One lock guards all nodes; it is held for walks, and never while a kernel runs.
#pragma once

#include <mutex>

#include "lazy/expression.h"

namespace mkldnn_ext {

// The nodes that some roots reach, locked, and with none of them busy.
class Graph {
 public:
  struct Entry {
    const Expression* handle;
    int uses;       // references from within the graph, and the caller's to a root
    bool in_parts;  // of a concatenation

    ExpressionNode* operator->() const { return handle->get(); }

    // Whether a tensor or another expression holds the node, and so may read it again.
    bool is_named() const { return handle->use_count() > uses; }
  };

  explicit Graph(std::initializer_list<const Expression*> roots = {});
  explicit Graph(const Expression& root) : Graph({&root}) {}

  // Operands come before their users.
  const c10::SmallVector<Entry, 16>& entries() const { return entries_; }
  const Entry& operator[](const Expression& node) const;

  // Runs a kernel without the lock. Other threads wait for the `busy` nodes. Afterwards the entries are out of date.
  void compute(at::ArrayRef<Expression> busy, const std::function<void()>& kernel);

 private:
  void visit(const Expression& node, bool in_parts);

  std::unique_lock<std::mutex> lock_;
  c10::SmallVector<Entry, 16> entries_;
};

// These need a Graph that holds the nodes.

// Of computing each element.
struct Cost {
  double streams = 0;  // arrays of the same size that are read
  double effort = 0;   // in additions
  int values = 0;      // in the longest of its programs
};

// The nodes in `written` count as buffers.
Cost cost_of(at::ArrayRef<const ExpressionNode*> roots, at::ArrayRef<const ExpressionNode*> written = {});

// The same channels of several channels-last expressions, which have no pending node.
c10::SmallVector<Expression, 4> narrowed(at::ArrayRef<Expression> roots, kernels::Range channels);

// Makes the node a buffer.
void become(ExpressionNode& node, Computed computed);

}  // namespace mkldnn_ext
