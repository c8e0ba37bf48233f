#include "lazy/retention.h"

#include <c10/util/flat_hash_map.h>

#include "lazy/evaluation.h"

namespace mkldnn_ext {
namespace {

// The margin is for coefficients and dropout's bits. Writing out a small expression would take longer than it is worth.
bool is_excessive(double held_bytes, const ExpressionNode& node) {
  return held_bytes > 1.25 * node.bytes() + (16 << 10);
}

// Finds the storages that nothing but some expressions keeps alive, by counting the references from within them.
class Holdings {
 public:
  // This needs a Graph, for its lock. An expression that is only an operand of the others is no root.
  explicit Holdings(at::ArrayRef<Expression> expressions) {
    for (const Expression& expression : expressions) count_references(expression);
    for (const Expression& expression : expressions) {
      Node& seen = nodes_.at(expression.get());
      if (expression.use_count() > seen.references && !std::exchange(seen.is_root, true)) roots_.push_back(&expression);
    }
    for (const auto& [node, seen] : nodes_) {
      if (!seen.is_root && seen.handle->use_count() > seen.references) keep(*node);
    }
    for (const auto& [tensor, references] : tensors_) {
      if (c10::raw::intrusive_ptr::use_count(tensor) > references) storage(*tensor).is_kept = true;
    }
    for (const Expression* root : roots_) {
      for (Storage* const held : storages_of(**root)) held->holders++;
    }
  }

  // The roots whose share of that memory is too large.
  std::vector<Expression> excessive() {
    std::vector<Expression> found;
    for (const Expression* root : roots_) {
      double bytes = 0;
      for (const Storage* const held : storages_of(**root)) {
        if (!held->is_kept && held->handle->use_count() == held->references)
          bytes += 1.0 * held->handle->nbytes() / held->holders;
      }
      if (is_excessive(bytes, **root)) found.push_back(*root);
    }
    return found;
  }

 private:
  struct Node {
    const Expression* handle = nullptr;
    long references = 0;
    bool is_root = false, is_kept = false;
  };

  struct Storage {
    const c10::Storage* handle = nullptr;
    size_t references = 0, holders = 0;
    bool is_kept = false;
  };

  Storage& storage(const c10::TensorImpl& tensor) { return storages_[tensor.unsafe_storage().unsafeGetStorageImpl()]; }

  void count_references(const Expression& node) {
    Node& seen = nodes_[node.get()];
    seen.references++;
    if (std::exchange(seen.handle, &node)) return;
    if (c10::TensorImpl* const tensor = node->memory.unsafeGetTensorImpl();
        node->memory.defined() && !tensors_[tensor]++) {
      storage(*tensor).handle = &tensor->unsafe_storage();
      storage(*tensor).references++;
    }
    for (const Expression& operand : node->operands) count_references(operand);
  }

  // Something else holds the node. What is held through a root is freed when that is written out.
  void keep(const ExpressionNode& node) {
    Node& seen = nodes_.at(&node);
    if (seen.is_root || std::exchange(seen.is_kept, true)) return;
    if (node.memory.defined()) storage(*node.memory.unsafeGetTensorImpl()).is_kept = true;
    for (const Expression& operand : node.operands) keep(*operand);
  }

  c10::SmallVector<Storage*, 8> storages_of(const ExpressionNode& root) {
    c10::SmallVector<Storage*, 8> found;
    c10::SmallVector<const ExpressionNode*, 16> nodes{&root};
    for (size_t i = 0; i < nodes.size(); i++) {
      for (const Expression& operand : nodes[i]->operands) {
        if (!std::ranges::count(nodes, operand.get())) nodes.push_back(operand.get());
      }
      Storage* const own = nodes[i]->memory.defined() ? &storage(*nodes[i]->memory.unsafeGetTensorImpl()) : nullptr;
      if (own && !std::ranges::count(found, own)) found.push_back(own);
    }
    return found;
  }

  std::vector<const Expression*> roots_;
  ska::flat_hash_map<const ExpressionNode*, Node> nodes_;
  ska::flat_hash_map<c10::TensorImpl*, size_t> tensors_;  // with the references from nodes
  ska::flat_hash_map<const c10::StorageImpl*, Storage> storages_;
};

// One thread's expressions that may hold too much. Time is counted in the bytes of new buffers.
class Candidates {
 public:
  void note(const Expression& expression) {
    if (is_excessive(expression->held_bytes, *expression)) {
      // It is left alone until as much has been allocated as it holds, which gives its reader time to come.
      candidates_.push_back({expression, now_ + expression->held_bytes});
    } else if (expression->kind == ExpressionNode::buffer) {
      now_ += expression->held_bytes;
    } else {
      return;
    }
    // A long list is examined less often, so the time that this takes does not grow with the square of its length.
    if (++notes_ * kExaminedPerNote >= candidates_.size()) examine(now_);
  }

  void examine(double time) {
    notes_ = 0;
    if (candidates_.empty()) return;
    for (const Expression& expression : excessive_by(time)) compact(expression);
  }

 private:
  static constexpr size_t kExaminedPerNote = 4;

  struct Candidate {
    std::weak_ptr<ExpressionNode> node;
    double due;
  };

  std::vector<Expression> excessive_by(double time) {
    std::vector<Expression> due;
    const Graph locked;
    std::erase_if(candidates_, [&](const Candidate& candidate) {
      Expression node = candidate.node.lock();
      if (!node || !is_excessive(node->held_bytes, *node)) return true;
      if (candidate.due <= time) due.push_back(std::move(node));
      return false;
    });
    return due.empty() ? due : Holdings(due).excessive();
  }

  std::vector<Candidate> candidates_;
  double now_ = 0;
  size_t notes_ = 0;
};

thread_local Candidates candidates;

}  // namespace

void note_retention(const Expression& expression) { candidates.note(expression); }

void release_retained() { candidates.examine(std::numeric_limits<double>::infinity()); }

}  // namespace mkldnn_ext
