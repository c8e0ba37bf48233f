#include "lazy/lowering.h"

namespace mkldnn_ext {
namespace {

using kernels::Act;
using kernels::Op;

bool is_step(const Expression& node, Op op) { return node->kind == ExpressionNode::step && node->op == op; }

// Fills in a FastForm from the outermost step inwards.
class Matcher {
 public:
  explicit Matcher(const ExpressionNode& root) : grid_(root.grid), dtype_(root.dtype) {}

  // The parameters are the last two operands of the step.
  bool activation(const ExpressionNode& node) {
    const Expression &first = node.operands.end()[-2], &second = node.operands.back();
    form.act = {node.act, first->value, second->value};
    if (node.act != Act::leaky) return first->kind == ExpressionNode::constant && second->kind == first->kind;
    if (!is_coefficient(first) || is_per_sample(first)) return false;
    form.slopes = values_of(first, 0, 1);
    return true;
  }

  std::optional<FastForm> finish(Expression node) {
    at::ScalarType dtype = dtype_;  // of the steps inside
    if (form.act.kind == Act::none && is_step(node, Op::multiply_add) && is_image(node->operands[0]) &&
        is_coefficient(node->operands[1])) {
      form.addend = node->operands[0]->memory;
      addend_scale_ = node->operands[1];
      node = node->operands[2];
      dtype = at::kFloat;
    }
    if (is_step(node, Op::normalize) && node->dtype == dtype) {
      mean_ = node->operands[1], scale_ = node->operands[2], shift_ = node->operands[3];
      node = node->operands[0], form.is_norm = true;
      if (!is_coefficient(mean_) || !is_coefficient(scale_) || !is_coefficient(shift_)) return std::nullopt;
    } else if (!addend_scale_) {
      // The first step of a fast case can be a product or a sum, but it would round the two together only once.
      const Expression term = peel(node, Op::add);
      scale_ = peel(node, Op::multiply);
      (scale_ ? offset_ : shift_) = term;
    }
    if (!is_image(node)) return std::nullopt;
    form.x = node->memory, form.x_node = node;
    if (!scale_ && !shift_ && !addend_scale_ && form.act.kind == Act::none) return std::move(form);
    const bool per_sample =
        std::ranges::any_of(std::array{mean_, scale_, shift_, offset_, addend_scale_}, is_per_sample);
    const int64_t sets = per_sample ? grid_.sizes[0] : 1;
    form.mean = values_of(mean_, 0, sets), form.scale = values_of(scale_, 1, sets);
    form.shift = values_of(shift_, -0.f, sets), form.sample_stride = per_sample ? grid_.channels() : 0;
    if (offset_) form.offset = values_of(offset_, 0, sets);
    if (addend_scale_) form.addend_scale = values_of(addend_scale_, 0, sets);
    return std::move(form);
  }

  FastForm form;

 private:
  bool is_image(const Expression& node) const {
    return node->kind == ExpressionNode::buffer && node->dtype == dtype_ && node->sizes() == grid_.sizes &&
           grid_.order == Order::channels_last && is_f32_or_bf16(node->memory) && pixel_pitch(node->memory);
  }

  bool is_coefficient(const Expression& node) const {
    if (node->kind != ExpressionNode::buffer) return node->kind == ExpressionNode::constant;
    // A fast case loads its coefficients again for each sample, which does not pay for the rows of a matrix.
    if (is_per_sample(node) && grid_.pixels() == 1) return false;
    return is_f32_or_bf16(node->memory) && node->sizes() != grid_.sizes &&
           grid_.array_of(node->memory)->pixel_stride == 0;
  }

  static bool is_per_sample(const Expression& node) {
    return node && node->kind == ExpressionNode::buffer && node->sizes()[0] > 1;
  }

  // If the node is such a step with a coefficient, returns that and moves on to the other operand.
  Expression peel(Expression& node, Op op) const {
    if (!is_step(node, op) || node->dtype != dtype_) return nullptr;
    for (const int i : {1, 0}) {
      Expression coefficient = node->operands[i];
      if (!is_coefficient(coefficient)) continue;
      node = node->operands[1 - i];
      return coefficient;
    }
    return nullptr;
  }

  std::vector<float> values_of(const Expression& node, float missing, int64_t sets) const {
    const int64_t channels = grid_.channels();
    std::vector<float> values(sets * channels + kernels::kChannelSlack);
    if (!node || node->kind == ExpressionNode::constant) {
      std::fill_n(values.begin(), sets * channels, node ? node->value : missing);
      return values;
    }
    const kernels::Array array = *grid_.array_of(node->memory);
    const auto copy = [&]<class T>(const T* from) {
      for (int64_t set = 0; set < sets; set++, from += array.sample_stride) {
        for (int64_t c = 0; c < channels; c++) values[set * channels + c] = from[c * array.channel_stride];
      }
    };
    node->dtype == at::kFloat ? copy(static_cast<const float*>(array.data))
                              : copy(static_cast<const at::BFloat16*>(array.data));
    return values;
  }

  const Grid& grid_;
  const at::ScalarType dtype_;
  Expression mean_, scale_, shift_, offset_, addend_scale_;
};

bool same_bits(float a, float b) { return std::bit_cast<uint32_t>(a) == std::bit_cast<uint32_t>(b); }

bool same_activation(const FastForm& a, const FastForm& b) {
  return a.act.kind == b.act.kind && same_bits(a.act.first, b.act.first) && same_bits(a.act.second, b.act.second) &&
         a.slopes == b.slopes;
}

// Whether a step's result is a bf16 number anyway, if its operands are.
bool is_exact(const ExpressionNode& node) {
  const auto is_narrow = [](const Expression& operand) {
    return operand->kind == ExpressionNode::constant
               ? operand->value != operand->value || at::BFloat16(operand->value) == operand->value
               : operand->dtype != at::kFloat;
  };
  const bool picks = node.op == Op::copy || (node.op >= Op::maximum && node.op <= Op::select) || node.act == Act::clamp;
  return picks && std::ranges::all_of(node.operands, is_narrow);
}

void add_boundaries(const ExpressionNode& node, int64_t first, std::vector<int64_t>& boundaries,
                    std::vector<std::pair<const ExpressionNode*, int64_t>>& seen) {
  if (node.operands.empty() || std::ranges::count(seen, std::pair(&node, first))) return;
  seen.emplace_back(&node, first);
  for (const Expression& operand : node.operands) {
    add_boundaries(*operand, first, boundaries, seen);
    if (node.kind == ExpressionNode::concatenation) boundaries.push_back(first += operand->sizes()[1]);
  }
}

void add_in_order(const ExpressionNode* node, c10::SmallVector<const ExpressionNode*, 16>& nodes) {
  if (std::ranges::count(nodes, node)) return;
  for (const Expression& operand : node->operands) add_in_order(operand.get(), nodes);
  nodes.push_back(node);
}

}  // namespace

std::optional<FastForm> FastForm::of(const Expression& root) {
  Matcher matcher(*root);
  if (!is_step(root, Op::activate)) return matcher.finish(root);
  return matcher.activation(*root) ? matcher.finish(root->operands[0]) : std::nullopt;
}

std::optional<FastForm> FastForm::differentiated_by(const ExpressionNode& derivative) {
  Matcher matcher(derivative);
  if (!matcher.activation(derivative)) return std::nullopt;
  const Expression& input = derivative.operands[1];
  if (!is_step(input, Op::activate)) return matcher.finish(input);
  // ReLU and an in-place leaky ReLU save their result, which has the sign of their input.
  const kernels::Activation& act = matcher.form.act;
  const bool keeps_sign = act.kind == Act::clamp ? act.first == 0 && act.second != act.second
                                                 : act.kind == Act::leaky && std::ranges::min(matcher.form.slopes) >= 0;
  auto form = keeps_sign && input->dtype == derivative.dtype ? of(input) : std::nullopt;
  return form && same_activation(*form, matcher.form) ? form : std::nullopt;
}

kernels::FastCase FastForm::raw() const {
  const auto data = [](const std::vector<float>& values) { return values.empty() ? nullptr : values.data(); };
  return {image_of(x),
          data(mean),
          data(scale),
          data(shift),
          data(offset),
          sample_stride,
          {act.kind, act.first, act.second, data(slopes)},
          addend.defined() ? addend.const_data_ptr() : nullptr,
          addend.defined() ? pixel_pitch(addend) : 0,
          data(addend_scale)};
}

bool FastForm::is_same(const FastForm& other) const {
  return x.is_same(other.x) && same_activation(*this, other) && mean == other.mean && scale == other.scale &&
         shift == other.shift && offset == other.offset;
}

Programs::Programs(at::ArrayRef<Expression> values, size_t stored, const Grid& grid, bool may_be_fast) {
  std::vector<int64_t> boundaries{0, grid.channels()};
  std::vector<std::pair<const ExpressionNode*, int64_t>> seen;
  for (const Expression& value : values) add_boundaries(*value, 0, boundaries, seen);
  if (boundaries.size() == 2) {
    add(values, stored, grid, {0, grid.channels()}, may_be_fast);
    return;
  }
  std::ranges::sort(boundaries);
  for (size_t i = 1; i < boundaries.size(); i++) {
    const kernels::Range channels{boundaries[i - 1], boundaries[i] - boundaries[i - 1]};
    Grid part = grid;
    part.sizes[1] = channels.count;
    if (channels.count) add(narrowed(values, channels), stored, part, channels, may_be_fast);
  }
}

void Programs::add(at::ArrayRef<Expression> values, size_t stored, const Grid& grid, kernels::Range channels,
                   bool may_be_fast) {
  c10::SmallVector<const ExpressionNode*, 16> nodes;
  for (const Expression& value : values) add_in_order(value.get(), nodes);
  TORCH_INTERNAL_ASSERT(nodes.size() <= kernels::Program::kMostValues);
  std::ranges::stable_sort(nodes, {}, [](const ExpressionNode* node) {
    return node->kind == ExpressionNode::constant ? 0 : node->kind == ExpressionNode::step ? 2 : 1;
  });
  const auto number_of = [&](const Expression& node) { return std::ranges::find(nodes, node.get()) - nodes.begin(); };
  std::array<size_t, kernels::Program::kMostValues> last_use{};
  for (size_t i = 0; i < nodes.size(); i++) {
    for (const Expression& operand : nodes[i]->operands) last_use[number_of(operand)] = i;
  }
  kernels::Program& program = programs_.emplace_back(channels);
  for (size_t i = 0; i < values.size(); i++) {
    (i < stored ? program.stored : program.summed).push_back(number_of(values[i]));
    last_use[number_of(values[i])] = nodes.size();
  }

  std::array<size_t, kernels::Program::kMostValues> taken_until{};  // for each slot
  for (size_t i = 0; i < nodes.size(); i++) {
    const ExpressionNode& node = *nodes[i];
    if (node.kind == ExpressionNode::constant) {
      program.constants.push_back(node.value);
    } else if (node.kind == ExpressionNode::step) {
      uint8_t slot = program.arrays.size();
      while (taken_until[slot] > i) slot++;
      taken_until[slot] = last_use[i];
      kernels::Program::Step& own =
          program.steps.emplace_back(node.op, node.act, node.dtype == at::kBFloat16 && !is_exact(node), slot);
      for (size_t k = 0; k < own.operands.size(); k++)
        own.operands[k] = number_of(node.operands[k % node.operands.size()]);
    } else {
      memory_.push_back(node.memory);
      program.arrays.push_back(node.kind == ExpressionNode::buffer
                                   ? grid.array_of(node.memory).value()
                                   : kernels::Array{node.memory.const_data_ptr(), kernels::Dtype::bit, node.first_bit,
                                                    grid.pixels() * node.bit_pitch, node.bit_pitch, 1});
    }
  }
  if (auto form = may_be_fast ? FastForm::of(values.back()) : std::nullopt)
    program.fast = forms_.emplace_back(*std::move(form)).raw();
}

bool Programs::join_samples(int64_t pixels) {
  for (const kernels::Program& program : programs_) {
    const auto runs_on = [&](const kernels::Array& a) {
      return pixels == 1 || a.sample_stride == a.pixel_stride * pixels;
    };
    if (!std::ranges::all_of(program.arrays, runs_on) || (program.fast && program.fast->sample_stride)) return false;
  }
  for (kernels::Program& program : programs_) {
    for (kernels::Array& array : program.arrays)
      array.pixel_stride = pixels == 1 ? array.sample_stride : array.pixel_stride;
  }
  return true;
}

}  // namespace mkldnn_ext
