#include "lazy/evaluation.h"

#include "diagnostics/report.h"

namespace mkldnn_ext {
namespace {

using kernels::Act;
using kernels::Op;
using Nodes = c10::SmallVector<const ExpressionNode*, 8>;

// The operands of a step may read four full images, and half as much again for broadcast coefficients and masks.
constexpr double kMostArraysRead = 4.5;

// They also leave room in the program for 24 more values, which is enough for the longest formula of an operator.
constexpr int kMostOperandValues = kernels::Program::kMostValues - 24;

// Whether a formula that will be read twice is cheaper to write out. A write and two reads cost about 3.5 reads, which
// is less than reading two arrays twice. A read from memory costs as much as 16 additions. Ties go to saving memory.
bool is_worth_writing(const ElementCost& cost) { return cost.arrays_read > 1.9 || cost.effort > 64; }

// Whether the node is computed from operands.
bool is_formula(const ExpressionNode& node) {
  return node.kind == ExpressionNode::step || node.kind == ExpressionNode::concatenation;
}

// What the caller wants from an evaluation of `root`.
struct Request {
  enum Use {
    last_read,    // it takes sums, and will not read the root again
    first_read,   // it will read the root again, so the root is written out if that is worth it
    write,        // the root is written out in any case
    copy_values,  // the values go to `copy`, and no node is written out
  };

  const Expression& root;
  Use use;
  Grid grid = root->grid;
  Tensor copy = {};
  const Expression& second_sum = kNone;  // a further expression, whose channel sums follow the root's
  double* channel_sums = nullptr;        // receives the sums over the pixels
  bool per_sample = true;                // whether `channel_sums` has a set for each sample, or one for the batch
  float* pixel_sums = nullptr;           // receives the sums over the channels

  static inline const Expression kNone;
  bool has_sums() const { return channel_sums || pixel_sums; }
};

// Serves one request, as a rule in one pass over memory.
class Evaluation {
 public:
  explicit Evaluation(const Request& request) : request_(request) {}

  void run() {
    while (true) {
      const Outcome outcome = attempt();
      if (outcome.is_done) return;
      if (outcome.write_first) materialized(outcome.write_first);
    }
  }

 private:
  // An attempt is cut short if it had to run a convolution, or if a node has to be written first in a separate pass.
  struct Outcome {
    bool is_done = false;
    Expression write_first = nullptr;
  };

  Outcome attempt() {
    Graph graph({&request_.root, &request_.second_sum});
    if (run_one_pending(graph)) return {};
    const bool has_concatenation = std::ranges::any_of(graph.entries(), &Graph::Entry::in_concatenation);
    Nodes written;
    for (const Graph::Entry& entry : graph.entries()) {
      if (!should_write(entry, written)) continue;
      // A pass over a concatenation has a program for each part, and can write only nodes with all of the channels.
      if (has_concatenation && *entry.handle != request_.root) return {.write_first = *entry.handle};
      written.push_back(entry.handle->get());
    }
    if (!written.empty() || request_.has_sums() || request_.copy.defined()) compute(graph, written);
    return {.is_done = true};
  }

  // `written` has the earlier nodes that this pass writes.
  bool should_write(const Graph::Entry& entry, const Nodes& written) const {
    if (entry->kind == ExpressionNode::buffer || entry->kind == ExpressionNode::constant) return false;
    const bool is_root = *entry.handle == request_.root;
    if (is_root && request_.use == Request::write) return true;
    if (request_.use == Request::copy_values || !is_formula(**entry.handle)) return false;
    const bool is_read_again =
        is_root ? request_.use == Request::first_read && (entry.is_held_outside() || request_.has_sums())
                : entry.is_held_outside() || (entry.in_concatenation && entry.uses > 1);
    return is_read_again && is_worth_writing(cost_of(entry.handle->get(), written));
  }

  // Returns the buffers that a result may overwrite: nothing can read them after this pass, and they are laid out like
  // the result.
  Nodes reusable_buffers(const Graph& graph, const Nodes& written) const {
    Nodes still_needed{request_.root.get()};
    Nodes reusable;
    for (auto entry = graph.entries().rbegin(); entry != graph.entries().rend(); ++entry) {  // readers come first
      const ExpressionNode* const node = entry->handle->get();
      if (entry->is_held_outside() || std::ranges::count(still_needed, node)) {
        if (std::ranges::count(written, node)) continue;  // it will let go of its operands
        for (const Expression& operand : node->operands) still_needed.push_back(operand.get());
      } else if (can_hold_result(*node)) {
        reusable.push_back(node);
      }
    }
    return reusable;
  }

  bool can_hold_result(const ExpressionNode& node) const {
    return node.kind == ExpressionNode::buffer && !node.borrowed && is_sole_owner(node.memory) &&
           node.sizes() == request_.grid.sizes &&
           same_order(node.sizes(), node.memory.strides(), request_.grid.strides());
  }

  // Runs the pass, which writes the nodes in `written`, fills the copy and takes the sums.
  void compute(Graph& graph, const Nodes& written) const {
    const Grid& grid = request_.grid;
    Nodes reusable = reusable_buffers(graph, written);
    c10::SmallVector<Expression, 4> outputs;  // first those that have a target, and then those that are summed
    c10::SmallVector<Tensor, 2> results;      // the memory for each node in `written`
    c10::SmallVector<kernels::Evaluation::Target, 2> targets;
    const auto add_target = [&](const Expression& node, const Tensor& memory, bool is_also_read) {
      outputs.push_back(node);
      targets.push_back({{memory.mutable_data_ptr(), dtype_of(memory)}, is_also_read});
    };
    for (const Graph::Entry& entry : graph.entries()) {
      if (!std::ranges::count(written, entry.handle->get())) continue;
      const auto reused = std::ranges::find(reusable, entry->dtype, &ExpressionNode::dtype);
      const bool reuses = reused != reusable.end();
      results.push_back(reuses ? (*reused)->memory : pooled(grid.sizes, grid.strides(), entry->dtype));
      add_target(*entry.handle, results.back(), reuses);
      if (reuses) reusable.erase(reused);
    }
    if (request_.copy.defined()) add_target(request_.root, request_.copy, false);
    if (request_.has_sums()) outputs.push_back(request_.root);
    if (request_.second_sum) outputs.push_back(request_.second_sum);

    const bool may_be_fast = outputs.size() == 1 && targets.size() == 1 && outputs[0]->dtype != at::kBool;
    Programs programs(outputs, targets.size(), grid, may_be_fast);
    const bool needs_samples = request_.channel_sums && request_.per_sample;
    const bool is_one_sample = !needs_samples && programs.join_samples(grid.pixels());
    const int64_t samples = is_one_sample ? 1 : grid.sizes[0];
    const int64_t channels = grid.channels();
    const int64_t pixels = grid.numel() / samples / channels;
    for (auto& [image, is_also_read] : targets)
      image = {image.data, image.dtype, samples, {1, 1, pixels}, channels, channels};
    const size_t sums_per_sample = channels * (request_.second_sum ? 2 : 1);
    std::vector<double> sums(request_.channel_sums ? samples * sums_per_sample : 0);
    graph.compute(at::ArrayRef(outputs.data(), results.size()), [&] {
      const Trace trace("pointwise", request_.has_sums() ? "sum" : "apply", "fused",
                        {grid.sizes, request_.root->dtype});
      double* const sums_data = sums.empty() ? nullptr : sums.data();
      kernels::table().evaluate({samples,
                                 pixels,
                                 channels,
                                 programs.raw(),
                                 {targets.data(), targets.size()},
                                 sums_data,
                                 request_.pixel_sums});
    });
    for (size_t i = 0; i < results.size(); i++) become_buffer(*outputs[i], {std::move(results[i])});
    for (size_t i = 0; i < sums.size(); i++)
      request_.channel_sums[request_.per_sample ? i : i % sums_per_sample] += sums[i];
  }

  const Request& request_;
};

// Returns the share of the channels that come from a ReLU.
double rectified_share(const ExpressionNode& node) {
  if (node.kind == ExpressionNode::step) {
    if (node.op != Op::activate || node.act != Act::clamp) return 0;
    const ExpressionNode& lower_bound = *node.operands[1];
    return lower_bound.kind == ExpressionNode::constant && lower_bound.value == 0 ? 1 : 0;
  }
  double share = 0;
  for (const Expression& part : node.operands) share += rectified_share(*part) * part->sizes()[1] / node.sizes()[1];
  return share;
}

// If a step on these operands would exceed the limits, returns the operand that takes the largest share of them.
Expression operand_to_write(at::ArrayRef<Expression> operands) {
  const Expression all = step({}, at::kFloat, Op::copy, operands);  // a root through which the graph reaches them
  const Graph graph(all);
  Nodes nodes;
  Expression largest;
  double largest_share = 0;
  for (const Expression& operand : operands) {
    nodes.push_back(operand.get());
    if (!is_formula(*operand)) continue;
    const ElementCost cost = cost_of(operand.get());
    const double share = cost.arrays_read / kMostArraysRead + 1.0 * cost.values / kMostOperandValues;
    if (share <= largest_share) continue;
    largest = operand;
    largest_share = share;
  }
  const ElementCost total = cost_of(nodes);
  const bool fits = total.arrays_read <= kMostArraysRead && total.values <= kMostOperandValues;
  return fits ? nullptr : largest;
}

// Whether the entry is a concatenation with a part so narrow that most of each vector read from it would stay empty.
bool has_narrow_part(const Graph::Entry& entry) {
  constexpr int64_t kFewestChannels = 8;  // half of the widest vector
  const auto is_narrow = [](const Expression& part) { return part->sizes()[1] < kFewestChannels; };
  return entry->kind == ExpressionNode::concatenation && std::ranges::any_of(entry->operands, is_narrow);
}

// Joins the moments of a concatenation's parts. Each part keeps its moments, which serve the next concatenation too.
kernels::Moments joined_moments(at::ArrayRef<Expression> parts, int64_t samples, int64_t channels, bool per_sample) {
  kernels::Moments moments;
  moments.mean.resize(samples * channels);
  moments.variance.resize(samples * channels);
  int64_t first_channel = 0;
  for (const Expression& part : parts) {
    const auto of_part = moments_of(readable(part), per_sample);
    const int64_t width = part->sizes()[1];
    for (int64_t sample = 0; sample < samples; sample++) {
      const int64_t from = sample * width % of_part->mean.size();  // a single set, for the batch, is repeated
      std::copy_n(&of_part->mean[from], width, &moments.mean[sample * channels + first_channel]);
      std::copy_n(&of_part->variance[from], width, &moments.variance[sample * channels + first_channel]);
    }
    first_channel += width;
  }
  return moments;
}

}  // namespace

Tensor memory_if_any(const Expression& expression) {
  const Graph graph(expression);
  return expression->kind == ExpressionNode::buffer ? expression->memory : Tensor();
}

Tensor materialized(const Expression& expression) {
  if (Tensor memory = memory_if_any(expression); memory.defined()) return memory;
  Evaluation({expression, Request::write}).run();
  return memory_if_any(expression);
}

void compact(const Expression& expression) {
  const Tensor memory = materialized(expression);
  if (memory.nbytes() >= storage_of(memory).nbytes()) return;
  Tensor copy = reordered(memory, preserved_strides(memory));
  const Graph graph(expression);
  become_buffer(*expression, {std::move(copy)});
}

bool is_borrowed(const Expression& expression) {
  const Graph graph(expression);
  return expression->borrowed;
}

c10::SmallVector<Expression, 4> parts_of(const Expression& expression) {
  const Graph graph(expression);
  return expression->kind == ExpressionNode::concatenation ? expression->operands
                                                           : c10::SmallVector<Expression, 4>{expression};
}

Tensor evaluated(const Expression& expression, at::ScalarType dtype) {
  const BelowAutogradGuard below_autograd;
  run_all_pending(expression);
  if (const Tensor memory = memory_if_any(expression); memory.defined()) return memory.to(dtype);
  const auto written_dtype = dtype == at::kDouble ? at::kFloat : dtype;  // kernels write no float64
  const Tensor copy = pooled(expression->sizes(), expression->grid.strides(), written_dtype);
  Evaluation({.root = expression, .use = Request::copy_values, .copy = copy}).run();
  return copy.to(dtype);
}

std::optional<Order> order_of(const Expression& expression) {
  const Tensor memory = memory_if_any(expression);
  if (!memory.defined()) return expression->grid.order;
  if (memory.dim() < 2 || is_expanded(memory)) return std::nullopt;
  if (memory.dim() <= 5 && memory.size(1) > 1 && memory.stride(1) == 1) return Order::channels_last;
  if (memory.dim() > 2 && memory.size(-1) > 1 && memory.stride(-1) == 1) return Order::rows;
  return std::nullopt;
}

Expression fitted(Expression expression, const Grid& grid) {
  const bool has_grid_sizes = expression->sizes() == grid.sizes;
  Tensor memory = memory_if_any(expression);
  if (!memory.defined()) {
    if (has_grid_sizes && expression->grid.order == grid.order) return expression;
    memory = materialized(expression);
  }
  if (has_grid_sizes && !is_expanded(memory) && grid.array_of(memory)) return expression;

  // Align the buffer's dimensions with the grid's last ones. Those that it lacks or repeats get size 1.
  Grid operand_grid{at::DimVector(grid.sizes.size(), 1), grid.order};
  Strides strides(grid.sizes.size(), 0);
  const int64_t missing_dims = std::ssize(grid.sizes) - memory.dim();
  for (int64_t d = 0; d < memory.dim(); d++) {
    if (memory.stride(d) == 0) continue;
    operand_grid.sizes[missing_dims + d] = memory.size(d);
    strides[missing_dims + d] = memory.stride(d);
  }
  memory = restrided(memory, operand_grid.sizes, strides, memory.storage_offset());
  if (!is_borrowed(expression) && grid.array_of(memory)) return buffer(std::move(memory));
  const bool is_copy_readable =
      grid.array_of(restrided(memory, operand_grid.sizes, operand_grid.strides(), 0)).has_value();
  return is_copy_readable ? buffer(reordered(memory, operand_grid.strides())) : nullptr;
}

Expression as_image(Expression expression) {
  const Grid grid{expression->grid.sizes};
  const Expression values = fitted(expression, grid);
  if (!values) return buffer(as_channels_last(materialized(expression)));
  return values->sizes() == grid.sizes ? values : step(grid, values->dtype, Op::copy, values);
}

void make_room(at::ArrayRef<Expression> operands) {
  while (const Expression operand = operand_to_write(operands)) materialized(operand);
}

Expression channels_of(const Expression& expression, kernels::Range channels) {
  run_all_pending(expression);
  const Graph graph(expression);
  if (!is_formula(*expression) || expression->grid.order != Order::channels_last) return nullptr;
  Expression slice = slice_channels(expression, channels)[0];
  return slice->dtype == expression->dtype ? slice : nullptr;  // a part of a concatenation may be narrower
}

Expression readable(Expression expression) {
  bool must_write = false;
  if (!memory_if_any(expression).defined()) {
    Evaluation({expression, Request::first_read}).run();
    const Graph graph(expression);
    must_write =
        expression->grid.order != Order::channels_last || std::ranges::any_of(graph.entries(), has_narrow_part);
  }
  const Tensor memory = must_write ? materialized(expression) : memory_if_any(expression);
  if (!memory.defined() || pixel_pitch(memory)) return expression;
  return buffer(as_channels_last(memory));
}

Reader::Reader(const Expression& expression) {
  if (!expression) return;
  const Graph graph(expression);
  if (expression->kind == ExpressionNode::buffer) {
    memory_ = expression->memory;
    input_ = {image_of(memory_)};
    return;
  }
  programs_.emplace(expression, /*stored=*/1, expression->grid, /*may_be_fast=*/true);
  const at::IntArrayRef sizes = expression->sizes();
  const auto dtype = expression->dtype == at::kFloat ? kernels::Dtype::f32 : kernels::Dtype::bf16;
  input_ = {{nullptr, dtype, sizes[0], extent_of(sizes.slice(2)), sizes[1]}, programs_->raw()};
}

ReadCost read_cost(const Expression& expression) {
  const Graph graph(expression);
  if (expression->kind == ExpressionNode::buffer) return {};
  const ElementCost cost = cost_of(expression.get());
  const Programs programs(expression, /*stored=*/1, expression->grid, /*may_be_fast=*/true);
  const bool is_fast =
      std::ranges::all_of(programs.raw(), [](const auto& program) { return program.fast.has_value(); });
  const int64_t terms = std::max<int64_t>(std::lround(cost.arrays_read), 1);
  int64_t effort = terms;
  if (!is_fast) {
    effort += std::lround(cost.effort) + 2;  // the evaluator also copies its result, which is a store and a load
  } else if (cost.effort >= kExponentialEffort) {
    effort += kExponentialEffort;  // a fast case does all cheaper steps while it waits for memory
  }
  return {terms, effort, is_fast, rectified_share(*expression) >= 0.5};
}

std::vector<double> channel_sums(const Expression& expression, const Grid& grid, bool per_sample) {
  std::vector<double> sums((per_sample ? grid.sizes[0] : 1) * grid.channels());
  const Request request{.root = expression,
                        .use = Request::last_read,
                        .grid = grid,
                        .channel_sums = sums.data(),
                        .per_sample = per_sample};
  Evaluation(request).run();
  return sums;
}

Tensor pixel_sums(const Expression& expression, const Grid& grid) {
  at::DimVector sizes = grid.sizes;
  sizes[grid.channel_dim()] = 1;
  Tensor sums = pooled(sizes, at::kFloat);
  std::fill_n(sums.mutable_data_ptr<float>(), sums.numel(), 0);
  const Request request{
      .root = expression, .use = Request::last_read, .grid = grid, .pixel_sums = sums.mutable_data_ptr<float>()};
  Evaluation(request).run();
  return sums;
}

std::shared_ptr<const GradientSums> gradient_sums(const Expression& grad, const Expression& x,
                                                  at::ArrayRef<float> centre, bool writes) {
  run_all_pending(grad, x, centre);
  auto known = facts_of(grad).sums;
  if (known && (!x || (known->x.lock() == x && centre.equals(known->centre)))) return known;
  const Grid grid{grad->grid.sizes};
  const int64_t channels = grid.channels();
  const int64_t sets = x ? centre.size() / channels : 1;
  Expression product;  // (x - centre) * grad
  if (x) {
    make_room({grad, x});
    product = step(grid, at::kFloat, Op::normalize, {x, per_channel(centre, grid), grad, constant(0)});
  }
  const auto sums =
      std::make_shared<GradientSums>(std::vector<double>(sets * kernels::kSums * channels), x, centre.vec());
  const Request request{.root = grad,
                        .use = writes ? Request::write : Request::first_read,
                        .grid = grid,
                        .second_sum = product,
                        .channel_sums = sums->values.data(),
                        .per_sample = sets > 1};
  Evaluation(request).run();
  const Graph graph(grad);
  grad->facts.sums = sums;
  return sums;
}

std::shared_ptr<const kernels::Moments> moments_of(const Expression& expression, bool per_sample) {
  const int64_t samples = expression->sizes()[0], channels = expression->sizes()[1];
  const auto known = facts_of(expression).moments;
  if (known && (!per_sample || std::ssize(known->mean) == samples * channels)) return known;
  const auto parts = parts_of(expression);
  const bool is_joined = parts.size() > 1;
  const auto moments = std::make_shared<const kernels::Moments>(
      is_joined ? joined_moments(parts, samples, channels, per_sample)
                : kernels::table().moments(Reader(expression).input(), per_sample));
  // Joined moments look like a set for each sample even where a part gave only the batch's. Those must not be kept.
  const Graph graph(expression);
  if (!is_joined || per_sample) expression->facts.moments = moments;
  return moments;
}

Facts facts_of(const Expression& expression) {
  const Graph graph(expression);
  return expression->facts;
}

}  // namespace mkldnn_ext
