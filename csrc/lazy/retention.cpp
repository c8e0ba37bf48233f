#include "lazy/retention.h"

#include <c10/util/flat_hash_map.h>

#include "lazy/evaluation.h"

namespace mkldnn_ext {
namespace {

// The margin of a quarter is for coefficients and dropout's bits. The 16 KB spare small expressions, for which writing
// out would take longer than the memory is worth.
bool is_excessive(double held_bytes, const ExpressionNode& node) {
  return held_bytes > 1.25 * node.bytes() + (16 << 10);
}

// Finds the storages that nothing but some expressions keeps alive. It counts the references to each node, tensor and
// storage from within those expressions. Anything with a higher reference count also has a holder outside.
class Holdings {
 public:
  // The caller holds a Graph, for its lock.
  explicit Holdings(at::ArrayRef<Expression> expressions) {
    for (const Expression& expression : expressions) count_references(expression);
    // An expression is a root if something outside holds it, and not just the other expressions.
    for (const Expression& expression : expressions) {
      NodeCount& count = nodes_.at(expression.get());
      if (count.is_root || expression.use_count() <= count.references) continue;
      count.is_root = true;
      roots_.push_back(&expression);
    }
    for (const auto& [node, count] : nodes_) {
      if (!count.is_root && count.handle->use_count() > count.references) mark_held_outside(*node);
    }
    for (const auto& [tensor, references] : tensor_references_) {
      if (c10::raw::intrusive_ptr::use_count(tensor) > references) storage_count(*tensor).is_held_outside = true;
    }
    for (const Expression* root : roots_) {
      for (StorageCount* const storage : storages_of(**root)) storage->roots++;
    }
  }

  // Returns the roots that keep too much alive. Roots that read the same storage are each charged an equal part of it.
  std::vector<Expression> excessive_roots() {
    std::vector<Expression> found;
    for (const Expression* root : roots_) {
      double bytes = 0;
      for (const StorageCount* const storage : storages_of(**root)) {
        if (!storage->is_held_outside && storage->handle->use_count() == storage->references)
          bytes += 1.0 * storage->handle->nbytes() / storage->roots;
      }
      if (is_excessive(bytes, **root)) found.push_back(*root);
    }
    return found;
  }

 private:
  struct NodeCount {
    const Expression* handle = nullptr;
    long references = 0;
    bool is_root = false, is_held_outside = false;
  };

  struct StorageCount {
    const c10::Storage* handle = nullptr;
    size_t references = 0;  // from the tensors in the nodes
    size_t roots = 0;       // how many roots reach it
    bool is_held_outside = false;
  };

  StorageCount& storage_count(const c10::TensorImpl& tensor) {
    return storages_[tensor.unsafe_storage().unsafeGetStorageImpl()];
  }

  void count_references(const Expression& node) {
    NodeCount& count = nodes_[node.get()];
    count.handle = &node;
    count.references++;
    if (count.references > 1) return;
    if (node->memory.defined()) count_reference(node->memory.unsafeGetTensorImpl());
    for (const Expression& operand : node->operands) count_references(operand);
  }

  void count_reference(c10::TensorImpl* tensor) {
    size_t& references = tensor_references_[tensor];
    references++;
    if (references > 1) return;
    StorageCount& storage = storage_count(*tensor);
    storage.handle = &tensor->unsafe_storage();
    storage.references++;
  }

  // The mark stops at a root, because what is held through a root is freed once that root is written out.
  void mark_held_outside(const ExpressionNode& node) {
    NodeCount& count = nodes_.at(&node);
    if (count.is_root || count.is_held_outside) return;
    count.is_held_outside = true;
    if (node.memory.defined()) storage_count(*node.memory.unsafeGetTensorImpl()).is_held_outside = true;
    for (const Expression& operand : node.operands) mark_held_outside(*operand);
  }

  // Returns each storage that the root reaches, once.
  c10::SmallVector<StorageCount*, 8> storages_of(const ExpressionNode& root) {
    c10::SmallVector<StorageCount*, 8> found;
    c10::SmallVector<const ExpressionNode*, 16> nodes{&root};
    for (size_t i = 0; i < nodes.size(); i++) {
      for (const Expression& operand : nodes[i]->operands) {
        if (!std::ranges::count(nodes, operand.get())) nodes.push_back(operand.get());
      }
      if (!nodes[i]->memory.defined()) continue;
      StorageCount* const storage = &storage_count(*nodes[i]->memory.unsafeGetTensorImpl());
      if (!std::ranges::count(found, storage)) found.push_back(storage);
    }
    return found;
  }

  std::vector<const Expression*> roots_;
  ska::flat_hash_map<const ExpressionNode*, NodeCount> nodes_;
  ska::flat_hash_map<c10::TensorImpl*, size_t> tensor_references_;  // from the nodes
  ska::flat_hash_map<const c10::StorageImpl*, StorageCount> storages_;
};

// One thread's expressions that may hold too much. Their clock is the number of bytes in new buffers.
class Candidates {
 public:
  void note(const Expression& expression) {
    if (is_excessive(expression->held_bytes, *expression)) {
      // It is left alone until as much has been allocated as it holds, which gives its reader time to come.
      candidates_.push_back({expression, allocated_bytes_ + expression->held_bytes});
    } else if (expression->kind == ExpressionNode::buffer) {
      allocated_bytes_ += expression->held_bytes;
    } else {
      return;
    }
    notes_since_examination_++;
    if (notes_since_examination_ * kExaminedPerNote >= candidates_.size()) examine(allocated_bytes_);
  }

  // Writes out the candidates that are due by this time and still hold too much.
  void examine(double time) {
    notes_since_examination_ = 0;
    if (candidates_.empty()) return;
    for (const Expression& expression : excessive_by(time)) compact(expression);
  }

 private:
  // A long list is examined less often, so that the total time does not grow with the square of its length.
  static constexpr size_t kExaminedPerNote = 4;

  struct Candidate {
    std::weak_ptr<ExpressionNode> node;
    double due_time;
  };

  // It also drops the candidates that have died or have been written out.
  std::vector<Expression> excessive_by(double time) {
    std::vector<Expression> due;
    const Graph lock;
    std::erase_if(candidates_, [&](const Candidate& candidate) {
      Expression node = candidate.node.lock();
      if (!node || !is_excessive(node->held_bytes, *node)) return true;
      if (candidate.due_time <= time) due.push_back(std::move(node));
      return false;
    });
    if (due.empty()) return {};
    return Holdings(due).excessive_roots();
  }

  std::vector<Candidate> candidates_;
  double allocated_bytes_ = 0;
  size_t notes_since_examination_ = 0;
};

thread_local Candidates candidates;

}  // namespace

void note_retention(const Expression& expression) { candidates.note(expression); }

void release_retained() { candidates.examine(std::numeric_limits<double>::infinity()); }

}  // namespace mkldnn_ext
