#include "lazy/evaluation.h"

#include "diagnostics/report.h"

namespace mkldnn_ext {
namespace {

using kernels::Act;
using kernels::Op;
using Nodes = c10::SmallVector<const ExpressionNode*, 8>;

// A step's operands read at most this many arrays of its size, and leave room in a program for the longest formula.
constexpr double kMostStreams = 4.5;
constexpr int kMostOperandValues = kernels::Program::kMostValues - 24;

// A write and two reads cost about 3.5 reads, and a read from memory as much as 16 additions. Ties go to saving memory.
bool is_worth_writing(const Cost& cost) { return cost.streams > 1.9 || cost.effort > 64; }

bool is_formula(const ExpressionNode& node) {
  return node.kind == ExpressionNode::step || node.kind == ExpressionNode::concatenation;
}

// Runs one pending convolution, with the derivative of an activation as its epilogue if nothing else reads its result.
bool run_a_pending(Graph& graph) {
  const auto& entries = graph.entries();
  const auto found = std::ranges::find(entries, ExpressionNode::pending, [](const auto& entry) { return entry->kind; });
  if (found == entries.end()) return false;
  const auto reader = std::ranges::find_if(entries, [&](const Graph::Entry& entry) {
    return entry->kind == ExpressionNode::step && entry->op == Op::derivative && entry->operands[0] == *found->handle;
  });
  const bool is_private =
      reader != entries.end() && found->handle->use_count() == 1 && (*reader)->dtype == (*found)->dtype;
  const auto activation = is_private ? FastForm::differentiated_by(**reader->handle) : std::nullopt;
  const Expression convolution = *found->handle, user = activation ? *reader->handle : convolution;
  Computed result;
  graph.compute({convolution, user}, [&] { result = convolution->convolution(activation ? &*activation : nullptr); });
  const bool is_fused = activation && result.facts.sums;
  if (is_fused) const Trace trace("activation", "backward", "in convolution", {user->sizes(), user->dtype});
  become(is_fused ? *user : *convolution, std::move(result));
  return true;
}

struct Request {
  const Expression& root;
  enum { reads, reads_again, writes, copies } use;
  Grid grid = root->grid;
  Tensor copy = {};  // that takes the values
  const Expression& second_sum = kNone;
  double* channel_sums = nullptr;
  bool per_sample = true;
  float* pixel_sums = nullptr;

  static inline const Expression kNone;
  bool has_sums() const { return channel_sums || pixel_sums; }
};

class Evaluation {
 public:
  explicit Evaluation(const Request& request) : request_(request) {}

  void run() {
    for (Expression first; !attempt(first);) {
      if (first) materialized(std::exchange(first, nullptr));
    }
  }

 private:
  // Fails if a convolution had to run, or if a node has to be written `first` in a pass of its own.
  bool attempt(Expression& first) {
    Graph graph({&request_.root, &request_.second_sum});
    if (run_a_pending(graph)) return false;
    const bool has_parts = std::ranges::any_of(graph.entries(), &Graph::Entry::in_parts);
    Nodes written;
    for (const Graph::Entry& entry : graph.entries()) {
      const bool is_root = *entry.handle == request_.root;
      if (entry->kind == ExpressionNode::buffer || entry->kind == ExpressionNode::constant) continue;
      if (!is_root || request_.use != Request::writes) {
        const bool is_read_again =
            is_root ? request_.use == Request::reads_again && (entry.is_named() || request_.has_sums())
                    : entry.is_named() || (entry.in_parts && entry.uses > 1);
        if (!is_read_again || request_.use == Request::copies || !is_formula(**entry.handle) ||
            !is_worth_writing(cost_of(entry.handle->get(), written))) {
          continue;
        }
      }
      if (has_parts && !is_root) return first = *entry.handle, false;
      written.push_back(entry.handle->get());
    }
    if (!written.empty() || request_.has_sums() || request_.copy.defined()) compute(graph, written);
    return true;
  }

  // The buffers that nothing can read after this pass.
  Nodes dying_buffers(const Graph& graph, const Nodes& written) const {
    Nodes kept{request_.root.get()}, dying;
    for (auto entry = graph.entries().rbegin(); entry != graph.entries().rend(); ++entry) {
      const ExpressionNode* const node = entry->handle->get();
      if (entry->is_named() || std::ranges::count(kept, node)) {
        if (std::ranges::count(written, node)) continue;
        for (const Expression& operand : node->operands) kept.push_back(operand.get());
      } else if (node->kind == ExpressionNode::buffer && is_sole_owner(*node) && node->sizes() == request_.grid.sizes &&
                 same_order(node->sizes(), node->memory.strides(), request_.grid.strides())) {
        dying.push_back(node);
      }
    }
    return dying;
  }

  static bool is_sole_owner(const ExpressionNode& node) {
    return !node.borrowed && mkldnn_ext::is_sole_owner(node.memory);
  }

  void compute(Graph& graph, const Nodes& written) const {
    const Grid& grid = request_.grid;
    Nodes dying = dying_buffers(graph, written);
    c10::SmallVector<Expression, 4> values;
    c10::SmallVector<Tensor, 2> results;
    c10::SmallVector<kernels::Evaluation::Target, 2> targets;
    for (const Graph::Entry& entry : graph.entries()) {
      if (!std::ranges::count(written, entry.handle->get())) continue;
      const auto free = std::ranges::find(dying, entry->dtype, &ExpressionNode::dtype);
      values.push_back(*entry.handle);
      results.push_back(free != dying.end() ? (*free)->memory : pooled(grid.sizes, grid.strides(), entry->dtype));
      targets.push_back({{results.back().mutable_data_ptr(), dtype_of(results.back())}, free != dying.end()});
      if (free != dying.end()) dying.erase(free);
    }
    if (request_.copy.defined()) {
      values.push_back(request_.root);
      targets.push_back({{request_.copy.mutable_data_ptr(), dtype_of(request_.copy)}, false});
    }
    if (request_.has_sums()) values.push_back(request_.root);
    if (request_.second_sum) values.push_back(request_.second_sum);

    Programs programs(values, targets.size(), grid,
                      values.size() == 1 && targets.size() == 1 && values[0]->dtype != at::kBool);
    const bool joins = !(request_.channel_sums && request_.per_sample) && programs.join_samples(grid.pixels());
    const int64_t samples = joins ? 1 : grid.sizes[0], pixels = grid.numel() / samples / grid.channels();
    for (auto& [image, is_read] : targets)
      image = {image.data, image.dtype, samples, {1, 1, pixels}, grid.channels(), grid.channels()};
    const size_t width = grid.channels() * (request_.second_sum ? 2 : 1);
    std::vector<double> sums(request_.channel_sums ? samples * width : 0);
    graph.compute(at::ArrayRef(values.data(), results.size()), [&] {
      const Trace trace("pointwise", request_.has_sums() ? "sum" : "apply", "fused",
                        {grid.sizes, request_.root->dtype});
      kernels::table().evaluate({samples,
                                 pixels,
                                 grid.channels(),
                                 programs.raw(),
                                 {targets.data(), targets.size()},
                                 sums.empty() ? nullptr : sums.data(),
                                 request_.pixel_sums});
    });
    for (size_t i = 0; i < results.size(); i++) become(*values[i], {std::move(results[i])});
    for (size_t i = 0; i < sums.size(); i++) request_.channel_sums[request_.per_sample ? i : i % width] += sums[i];
  }

  const Request& request_;
};

void run_pendings(const Expression& expression) {
  for (bool more = true; more;) {
    Graph graph(expression);
    more = run_a_pending(graph);
  }
}

// The share of the channels that come from a ReLU.
double rectified_share(const ExpressionNode& node) {
  if (node.kind == ExpressionNode::step)
    return node.op == Op::activate && node.act == Act::clamp && node.operands[1]->kind == ExpressionNode::constant &&
           node.operands[1]->value == 0;
  double share = 0;
  for (const Expression& part : node.operands) share += rectified_share(*part) * part->sizes()[1] / node.sizes()[1];
  return share;
}

}  // namespace

Tensor memory_if_any(const Expression& expression) {
  const Graph graph(expression);
  return expression->kind == ExpressionNode::buffer ? expression->memory : Tensor();
}

Tensor materialized(const Expression& expression) {
  if (Tensor memory = memory_if_any(expression); memory.defined()) return memory;
  Evaluation({expression, Request::writes}).run();
  return memory_if_any(expression);
}

void compact(const Expression& expression) {
  const Tensor memory = materialized(expression);
  if (memory.nbytes() >= storage_of(memory).nbytes()) return;
  Tensor copy = reordered(memory, preserved_strides(memory));
  const Graph graph(expression);
  become(*expression, {std::move(copy)});
}

bool is_pending(const Expression& expression) { return Graph(expression)[expression]->kind == ExpressionNode::pending; }

bool is_borrowed(const Expression& expression) { return Graph(expression)[expression]->borrowed; }

c10::SmallVector<Expression, 4> parts_of(const Expression& expression) {
  const Graph graph(expression);
  return expression->kind == ExpressionNode::concatenation ? expression->operands
                                                           : c10::SmallVector<Expression, 4>{expression};
}

Tensor evaluated(const Expression& expression, at::ScalarType dtype) {
  const BelowAutogradGuard below_autograd;
  run_pendings(expression);
  if (const Tensor memory = memory_if_any(expression); memory.defined()) return memory.to(dtype);
  const Tensor copy =
      pooled(expression->sizes(), expression->grid.strides(), dtype == at::kDouble ? at::kFloat : dtype);
  Evaluation({.root = expression, .use = Request::copies, .copy = copy}).run();
  return copy.to(dtype);
}

std::optional<Order> order_of(const Expression& expression) {
  const Tensor memory = memory_if_any(expression);
  if (!memory.defined()) return expression->grid.order;
  if (memory.dim() < 2) return std::nullopt;
  if (memory.dim() <= 5 && memory.size(1) > 1 && memory.stride(1) == 1 && !is_expanded(memory))
    return Order::channels_last;
  if (memory.dim() > 2 && memory.size(-1) > 1 && memory.stride(-1) == 1 && !is_expanded(memory)) return Order::rows;
  return std::nullopt;
}

Expression fitted(Expression expression, const Grid& grid) {
  const bool is_whole = expression->sizes() == grid.sizes;
  Tensor memory = memory_if_any(expression);
  if (!memory.defined() && is_whole && expression->grid.order == grid.order) return expression;
  if (!memory.defined()) memory = materialized(expression);
  if (is_whole && !is_expanded(memory) && grid.array_of(memory)) return expression;

  Grid own{at::DimVector(grid.sizes.size(), 1), grid.order};
  Strides strides(grid.sizes.size(), 0);
  for (int64_t d = -memory.dim(); d < 0; d++) {
    if (memory.stride(d)) own.sizes.end()[d] = memory.size(d), strides.end()[d] = memory.stride(d);
  }
  memory = restrided(memory, own.sizes, strides, memory.storage_offset());
  if (!is_borrowed(expression) && grid.array_of(memory)) return buffer(std::move(memory));
  if (!grid.array_of(restrided(memory, own.sizes, own.strides(), 0))) return nullptr;
  return buffer(reordered(memory, own.strides()));
}

Expression as_image(Expression expression) {
  const Grid grid{expression->grid.sizes};
  const Expression values = fitted(expression, grid);
  if (!values) return buffer(as_channels_last(materialized(expression)));
  return values->sizes() == grid.sizes ? values : step(grid, values->dtype, Op::copy, values);
}

void make_room(at::ArrayRef<Expression> operands) {
  while (true) {
    Expression largest;
    {
      const Expression all = step({}, at::kFloat, Op::copy, operands);
      const Graph graph(all);
      Nodes nodes;
      double most = 0;
      for (const Expression& operand : operands) {
        nodes.push_back(operand.get());
        const Cost own = is_formula(*operand) ? cost_of(operand.get()) : Cost{};
        if (const double size = own.streams / kMostStreams + 1.0 * own.values / kMostOperandValues; size > most)
          most = size, largest = operand;
      }
      const Cost cost = cost_of(nodes);
      if (!largest || (cost.streams <= kMostStreams && cost.values <= kMostOperandValues)) return;
    }
    materialized(largest);
  }
}

Expression channels_of(const Expression& expression, kernels::Range channels) {
  run_pendings(expression);
  const Graph graph(expression);
  if (!is_formula(*expression) || expression->grid.order != Order::channels_last) return nullptr;
  Expression part = narrowed(expression, channels)[0];
  return part->dtype == expression->dtype ? part : nullptr;
}

Expression readable(Expression expression) {
  constexpr int64_t kFewestChannels = 8;  // of a part. With fewer, most of each vector that is read stays empty
  bool must_write = false;
  if (!memory_if_any(expression).defined()) {
    Evaluation({expression, Request::reads_again}).run();
    const Graph graph(expression);
    must_write =
        expression->grid.order != Order::channels_last || std::ranges::any_of(graph.entries(), [](const auto& entry) {
          return entry->kind == ExpressionNode::concatenation &&
                 std::ranges::any_of(entry->operands,
                                     [](const Expression& part) { return part->sizes()[1] < kFewestChannels; });
        });
  }
  const Tensor memory = must_write ? materialized(expression) : memory_if_any(expression);
  return !memory.defined() || pixel_pitch(memory) ? expression : buffer(as_channels_last(memory));
}

Reader::Reader(const Expression& expression) {
  if (!expression) return;
  const Graph graph(expression);
  if (expression->kind == ExpressionNode::buffer) {
    input_ = {image_of(memory_ = expression->memory)};
    return;
  }
  const at::IntArrayRef sizes = expression->sizes();
  input_ = {{nullptr, expression->dtype == at::kFloat ? kernels::Dtype::f32 : kernels::Dtype::bf16, sizes[0],
             extent_of(sizes.slice(2)), sizes[1]},
            programs_.emplace(expression, 1, expression->grid, true).raw()};
}

ReadCost read_cost(const Expression& expression) {
  const Graph graph(expression);
  if (expression->kind == ExpressionNode::buffer) return {};
  const Cost cost = cost_of(expression.get());
  const Programs programs(expression, 1, expression->grid, true);
  const bool is_fast =
      std::ranges::all_of(programs.raw(), [](const auto& program) { return program.fast.has_value(); });
  const int64_t terms = std::max<int64_t>(std::lround(cost.streams), 1);
  // A fast case does its cheap steps while it waits for memory. A program also copies its arrays and its result.
  const int64_t effort = is_fast ? terms + (cost.effort >= 24 ? 24 : 0) : std::lround(cost.effort) + terms + 2;
  return {terms, effort, is_fast, rectified_share(*expression) >= 0.5};
}

std::vector<double> channel_sums(const Expression& expression, const Grid& grid, bool per_sample) {
  std::vector<double> sums((per_sample ? grid.sizes[0] : 1) * grid.channels());
  Evaluation(
      {.root = expression, .use = Request::reads, .grid = grid, .channel_sums = sums.data(), .per_sample = per_sample})
      .run();
  return sums;
}

Tensor pixel_sums(const Expression& expression, const Grid& grid) {
  at::DimVector sizes = grid.sizes;
  sizes[grid.channel_dim()] = 1;
  Tensor sums = pooled(sizes, at::kFloat);
  std::fill_n(sums.mutable_data_ptr<float>(), sums.numel(), 0);
  Evaluation({.root = expression, .use = Request::reads, .grid = grid, .pixel_sums = sums.mutable_data_ptr<float>()})
      .run();
  return sums;
}

std::shared_ptr<const GradientSums> gradient_sums(const Expression& grad, const Expression& x,
                                                  at::ArrayRef<float> centre, bool writes) {
  run_pendings(grad);
  auto known = facts_of(grad).sums;
  if (known && (!x || (known->x.lock() == x && centre.equals(known->centre)))) return known;
  const Grid grid{grad->grid.sizes};
  const int64_t channels = grid.channels(), sets = x ? centre.size() / channels : 1;
  Expression product;
  if (x) {
    make_room({grad, x});
    product = step(grid, at::kFloat, Op::normalize, {x, per_channel(centre, grid), grad, constant(0)});
  }
  const auto sums =
      std::make_shared<GradientSums>(std::vector<double>(sets * kernels::kSums * channels), x, centre.vec());
  Evaluation({grad, writes ? Request::writes : Request::reads_again, grid, {}, product, sums->values.data(), sets > 1})
      .run();
  const Graph graph(grad);
  return grad->facts.sums = sums;
}

std::shared_ptr<const kernels::Moments> moments_of(const Expression& expression, bool per_sample) {
  const int64_t samples = expression->sizes()[0], channels = expression->sizes()[1];
  const auto known = facts_of(expression).moments;
  if (known && (!per_sample || std::ssize(known->mean) == samples * channels)) return known;
  const auto parts = parts_of(expression);
  kernels::Moments moments;
  if (parts.size() == 1) {
    moments = kernels::table().moments(Reader(expression).input(), per_sample);
  } else {
    // Each part keeps its own, which serve the next concatenation too.
    moments.mean.resize(samples * channels), moments.variance.resize(samples * channels);
    int64_t first = 0;
    for (const Expression& part : parts) {
      const auto own = moments_of(readable(part), per_sample);
      const int64_t width = part->sizes()[1];
      for (int64_t sample = 0; sample < samples; sample++) {
        const int64_t from = sample * width % own->mean.size();
        std::copy_n(&own->mean[from], width, &moments.mean[sample * channels + first]);
        std::copy_n(&own->variance[from], width, &moments.variance[sample * channels + first]);
      }
      first += width;
    }
  }
  const Graph graph(expression);
  const auto result = std::make_shared<const kernels::Moments>(std::move(moments));
  if (parts.size() == 1 || per_sample) expression->facts.moments = result;  // else a part may have had only the batch's
  return result;
}

Facts facts_of(const Expression& expression) {
  const Graph graph(expression);
  return expression->facts;
}

}  // namespace mkldnn_ext
