#include "lazy/graph.h"

#include <c10/util/ScopeExit.h>

#include <pthread.h>

#include <condition_variable>

#include "runtime/fork_safe_mutex.h"

namespace mkldnn_ext {
namespace {

using kernels::Op;

// These two are never destroyed, since Python may leave threads running at exit. A forked child gets a new condition
// variable, because the old one counts waiting threads that the child does not have.
auto& graph_mutex = *new ForkSafeMutex;
auto& node_finished = *new std::condition_variable;
[[maybe_unused]] const int forgets_waiters =
    pthread_atfork(nullptr, nullptr, [] { new (&node_finished) std::condition_variable; });

// kernels::Op lists the operations in order of their cost.
double effort_of(const ExpressionNode& node) {
  if (node.op >= Op::exp || kernels::has_exponential(node.act)) return kExponentialEffort;
  return node.op >= Op::divide ? kDivisionEffort : 1;
}

// Counts the elements of a buffer, without those that a stride of 0 repeats.
int64_t distinct_elements(const Tensor& memory) {
  int64_t count = 1;
  for (int64_t d = 0; d < memory.dim(); d++) count *= memory.stride(d) ? memory.size(d) : 1;
  return count;
}

// Slices expressions along the channels. A node that several of them share is sliced once, and stays shared.
class ChannelSlicer {
 public:
  explicit ChannelSlicer(kernels::Range channels) : channels_(channels) {}

  Expression operator()(const Expression& node) {
    if (node->kind == ExpressionNode::constant || node->sizes()[1] == 1 || node->sizes()[1] == channels_.count)
      return node;
    for (const auto& [whole, slice] : done_) {
      if (whole == node.get()) return slice;
    }
    Expression slice = make_slice(*node);
    done_.emplace_back(node.get(), slice);
    return slice;
  }

 private:
  Expression make_slice(const ExpressionNode& node) {
    Grid grid = node.grid;
    grid.sizes[1] = channels_.count;
    if (node.kind == ExpressionNode::buffer) {
      const Tensor& memory = node.memory;
      const int64_t offset = memory.storage_offset() + channels_.first * memory.stride(1);
      return buffer(restrided(memory, grid.sizes, memory.strides(), offset), node.borrowed);
    }
    if (node.kind == ExpressionNode::bits) {
      Expression mask = bit_mask(node.memory, grid, node.bit_pitch);
      mask->first_bit = node.first_bit + channels_.first;
      return mask;
    }
    c10::SmallVector<Expression, 4> operands;
    if (node.kind == ExpressionNode::step) {
      for (const Expression& operand : node.operands) operands.push_back((*this)(operand));
      return step(grid, node.dtype, node.op, operands, node.act);
    }
    // Of a concatenation, the parts that overlap the slice remain.
    int64_t first = 0;
    for (const Expression& part : node.operands) {
      const kernels::Range in_part =
          kernels::overlap({channels_.first - first, channels_.count}, {0, part->sizes()[1]});
      if (in_part.count) operands.push_back(ChannelSlicer(in_part)(part));
      first += part->sizes()[1];
    }
    return operands.size() == 1 ? operands[0] : concatenation(operands, node.dtype);
  }

  const kernels::Range channels_;
  c10::SmallVector<std::pair<const ExpressionNode*, Expression>, 16> done_;
};

}  // namespace

Graph::Graph(std::initializer_list<const Expression*> roots) : lock_(graph_mutex) {
  node_finished.wait(lock_, [&] {
    entries_.clear();
    for (const Expression* root : roots) {
      if (*root) visit(*root, false);
    }
    return std::ranges::none_of(entries_, [](const Entry& entry) { return entry->busy; });
  });
}

void Graph::visit(const Expression& node, bool in_concatenation) {
  for (Entry& entry : entries_) {
    if (*entry.handle != node) continue;
    entry.uses++;
    entry.in_concatenation |= in_concatenation;
    return;
  }
  for (const Expression& operand : node->operands)
    visit(operand, in_concatenation || node->kind == ExpressionNode::concatenation);
  entries_.push_back({&node, 1, in_concatenation});
}

void Graph::compute(at::ArrayRef<Expression> busy, const std::function<void()>& kernel) {
  for (const Expression& node : busy) node->busy = true;
  entries_.clear();
  lock_.unlock();
  const auto finish = c10::make_scope_exit([&] {
    lock_.lock();
    for (const Expression& node : busy) node->busy = false;
    node_finished.notify_all();
  });
  kernel();
}

ElementCost cost_of(at::ArrayRef<const ExpressionNode*> roots, at::ArrayRef<const ExpressionNode*> written) {
  ElementCost cost;
  double numel = 1;
  for (const ExpressionNode* root : roots) numel = std::max<double>(numel, root->grid.numel());
  c10::SmallVector<const ExpressionNode*, 16> seen, to_visit;
  to_visit.append(roots.begin(), roots.end());
  while (!to_visit.empty()) {
    const ExpressionNode* const node = to_visit.pop_back_val();
    if (std::ranges::count(seen, node)) continue;
    seen.push_back(node);
    cost.values++;
    if (node->kind == ExpressionNode::pending || std::ranges::count(written, node)) {
      cost.arrays_read++;
    } else if (node->kind == ExpressionNode::buffer) {
      const double relative_width = node->dtype == at::kBool ? 0.25 : 1;
      cost.arrays_read += distinct_elements(node->memory) / numel * relative_width;
    } else if (node->kind == ExpressionNode::concatenation) {
      int values = 0;  // each part has a program of its own, so only the longest counts
      for (const Expression& part : node->operands) {
        const ElementCost part_cost = cost_of(part.get(), written);
        const double share = part->grid.numel() / numel;
        cost.arrays_read += part_cost.arrays_read * share;
        cost.effort += part_cost.effort * share;
        values = std::max(values, part_cost.values);
      }
      cost.values += values;
    } else if (node->kind != ExpressionNode::constant) {
      cost.effort += effort_of(*node);
      for (const Expression& operand : node->operands) to_visit.push_back(operand.get());
    }
  }
  return cost;
}

c10::SmallVector<Expression, 4> slice_channels(at::ArrayRef<Expression> roots, kernels::Range channels) {
  ChannelSlicer slicer(channels);
  c10::SmallVector<Expression, 4> slices;
  for (const Expression& root : roots) slices.push_back(slicer(root));
  return slices;
}

void become_buffer(ExpressionNode& node, Computed computed) {
  node.kind = ExpressionNode::buffer;
  node.memory = std::move(computed.memory);
  node.borrowed = false;
  node.held_bytes = storage_of(node.memory).nbytes();
  node.operands.clear();
  node.convolution = nullptr;
  if (computed.facts.sums) node.facts.sums = std::move(computed.facts.sums);
}

}  // namespace mkldnn_ext
