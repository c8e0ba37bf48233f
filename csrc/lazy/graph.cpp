#include "lazy/graph.h"

#include <c10/util/ScopeExit.h>

#include <pthread.h>

#include <condition_variable>

#include "runtime/fork_safe_mutex.h"

namespace mkldnn_ext {
namespace {

using kernels::Op;

// Both outlive Python, and any thread that it leaves running. A forked child forgets the threads that were waiting.
auto& graph_mutex = *new ForkSafeMutex;
auto& node_finished = *new std::condition_variable;
[[maybe_unused]] const int forgets_waiters =
    pthread_atfork(nullptr, nullptr, [] { new (&node_finished) std::condition_variable; });

// From the instructions that each takes on AVX-512.
double effort_of(const ExpressionNode& node) {
  const bool is_exponential = node.op >= Op::exp || kernels::has_exponential(node.act);
  return is_exponential ? 24 : node.op >= Op::divide ? 8 : 1;
}

// The elements of a buffer that are not repeats.
int64_t distinct_elements(const Tensor& memory) {
  int64_t count = 1;
  for (int64_t d = 0; d < memory.dim(); d++) count *= memory.stride(d) ? memory.size(d) : 1;
  return count;
}

class Narrowing {
 public:
  explicit Narrowing(kernels::Range channels) : channels_(channels) {}

  Expression operator()(const Expression& node) {
    if (node->kind == ExpressionNode::constant || node->sizes()[1] == 1 || node->sizes()[1] == channels_.count)
      return node;
    for (const auto& [whole, part] : done_) {
      if (whole == node.get()) return part;
    }
    Expression part = narrow(*node);
    return done_.emplace_back(node.get(), std::move(part)).second;
  }

 private:
  Expression narrow(const ExpressionNode& node) {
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
    int64_t first = 0;
    for (const Expression& part : node.operands) {
      const kernels::Range own = kernels::overlap({channels_.first - first, channels_.count}, {0, part->sizes()[1]});
      if (own.count) operands.push_back(Narrowing(own)(part));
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

void Graph::visit(const Expression& node, bool in_parts) {
  for (Entry& entry : entries_) {
    if (*entry.handle != node) continue;
    entry.uses++, entry.in_parts |= in_parts;
    return;
  }
  for (const Expression& operand : node->operands)
    visit(operand, in_parts || node->kind == ExpressionNode::concatenation);
  entries_.push_back({&node, 1, in_parts});
}

const Graph::Entry& Graph::operator[](const Expression& node) const {
  return *std::ranges::find(entries_, node.get(), &Entry::operator->);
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

Cost cost_of(at::ArrayRef<const ExpressionNode*> roots, at::ArrayRef<const ExpressionNode*> written) {
  Cost cost;
  double numel = 1;
  for (const ExpressionNode* root : roots) numel = std::max<double>(numel, root->grid.numel());
  c10::SmallVector<const ExpressionNode*, 16> seen, left;
  left.append(roots.begin(), roots.end());
  while (!left.empty()) {
    const ExpressionNode* const node = left.pop_back_val();
    if (std::ranges::count(seen, node)) continue;
    seen.push_back(node);
    cost.values++;
    if (node->kind == ExpressionNode::pending || std::ranges::count(written, node)) {
      cost.streams++;
    } else if (node->kind == ExpressionNode::buffer) {
      cost.streams += distinct_elements(node->memory) / numel * (node->dtype == at::kBool ? 0.25 : 1);
    } else if (node->kind == ExpressionNode::concatenation) {
      int values = 0;
      for (const Expression& part : node->operands) {
        const Cost own = cost_of(part.get(), written);
        const double share = part->grid.numel() / numel;
        cost.streams += own.streams * share, cost.effort += own.effort * share, values = std::max(values, own.values);
      }
      cost.values += values;
    } else if (node->kind != ExpressionNode::constant) {
      cost.effort += effort_of(*node);
      for (const Expression& operand : node->operands) left.push_back(operand.get());
    }
  }
  return cost;
}

c10::SmallVector<Expression, 4> narrowed(at::ArrayRef<Expression> roots, kernels::Range channels) {
  Narrowing narrow(channels);
  c10::SmallVector<Expression, 4> parts;
  for (const Expression& root : roots) parts.push_back(narrow(root));
  return parts;
}

void become(ExpressionNode& node, Computed computed) {
  node.kind = ExpressionNode::buffer, node.memory = std::move(computed.memory), node.borrowed = false;
  node.held_bytes = storage_of(node.memory).nbytes();
  node.operands.clear(), node.convolution = nullptr;
  if (computed.facts.sums) node.facts.sums = std::move(computed.facts.sums);
}

}  // namespace mkldnn_ext
