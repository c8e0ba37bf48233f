#include "lazy/pending.h"

#include "diagnostics/report.h"

namespace mkldnn_ext {
namespace {

// Returns an operand of a sum for which the predicate holds, or null if there is none or the node is no sum.
template <class Predicate>
const Expression* term_of(const ExpressionNode& sum, Predicate predicate) {
  if (!sum.is_step(kernels::Op::add)) return nullptr;
  const auto found = std::ranges::find_if(sum.operands, predicate);
  return found == sum.operands.end() ? nullptr : &*found;
}

const Expression* pending_term_of(const ExpressionNode& sum) {
  return term_of(sum, [](const Expression& term) { return term->kind == ExpressionNode::pending; });
}

// Runs a convolution. If it takes the epilogue, it is `last_step` that gets the result.
void run_pending(Graph& graph, Expression convolution, Expression last_step, const EpilogueForm* epilogue) {
  Computed result;
  graph.compute({convolution, last_step}, [&] { result = convolution->convolution(epilogue); });
  const bool is_fused = epilogue && result.facts.sums;
  if (is_fused) {  // the steps get a row in the report, although they took no time of their own
    const Trace trace(epilogue->residual ? "residual" : "activation", "backward", "in convolution",
                      {last_step->sizes(), last_step->dtype});
  }
  become_buffer(is_fused ? *last_step : *convolution, std::move(result));
}

// Runs the convolution in derivative(convolution + skip gradient), if the gradient has that form.
void run_with_residual(const Expression& grad, const Expression& x, at::ArrayRef<float> centre) {
  Graph graph({&grad, &x});
  if (!grad->is_step(kernels::Op::derivative) || std::ssize(centre) != grad->sizes()[1]) return;
  const Expression& sum = grad->operands[0];
  const Expression* const convolution = pending_term_of(*sum);
  if (!convolution || sum.use_count() > 1 || convolution->use_count() > 1) return;
  const auto is_like_gradient = [&](const Expression& node) {
    return node->dtype == grad->dtype && node->sizes() == grad->sizes();
  };
  const auto is_in_memory = [&](const Expression& node) {
    return is_like_gradient(node) && node->kind == ExpressionNode::buffer && is_channels_last(node->memory);
  };
  const Expression* const skip = term_of(*sum, is_in_memory);
  if (!skip || !is_in_memory(x) || !is_like_gradient(sum) || !is_like_gradient(*convolution)) return;
  std::optional<FastForm> activation = FastForm::differentiated_by(*grad);
  if (!activation || activation->sample_stride) return;
  EpilogueForm epilogue{*std::move(activation), {{(*skip)->memory, x->memory, x, centre.vec()}}};
  epilogue.residual->centre.resize(centre.size() + kernels::kChannelSlack);
  run_pending(graph, *convolution, grad, &epilogue);
}

}  // namespace

bool run_one_pending(Graph& graph) {
  const auto& entries = graph.entries();
  const auto found = std::ranges::find(entries, ExpressionNode::pending, [](const auto& entry) { return entry->kind; });
  if (found == entries.end()) return false;
  const auto reader = std::ranges::find_if(entries, [&](const Graph::Entry& entry) {
    return entry->is_step(kernels::Op::derivative) && entry->operands[0] == *found->handle;
  });
  const bool is_only_reader = reader != entries.end() && found->handle->use_count() == 1;
  const bool may_fuse = is_only_reader && (*reader)->dtype == (*found)->dtype;
  if (auto activation = may_fuse ? FastForm::differentiated_by(**reader->handle) : std::nullopt) {
    const EpilogueForm epilogue{*std::move(activation)};
    run_pending(graph, *found->handle, *reader->handle, &epilogue);
  } else {
    run_pending(graph, *found->handle, *found->handle, nullptr);
  }
  return true;
}

void run_all_pending(const Expression& expression) {
  while (true) {
    Graph graph(expression);
    if (!run_one_pending(graph)) return;
  }
}

void run_all_pending(const Expression& grad, const Expression& x, at::ArrayRef<float> centre) {
  if (x) run_with_residual(grad, x, centre);
  run_all_pending(grad);
}

bool is_pending(const Expression& expression) {
  const Graph graph(expression);
  return expression->kind == ExpressionNode::pending || pending_term_of(*expression);
}

bool ends_residual_block(const Expression& expression) {
  const Graph graph(expression);
  const auto is_norm = [](const Expression& term) { return term->is_step(kernels::Op::normalize); };
  return expression->is_step(kernels::Op::activate) && term_of(*expression->operands[0], is_norm);
}

}  // namespace mkldnn_ext
