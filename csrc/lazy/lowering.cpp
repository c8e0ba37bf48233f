#include "lazy/lowering.h"

namespace mkldnn_ext {
namespace {

using kernels::Act;
using kernels::Op;

// Matches an expression against the formula of a fast case, and fills in `form`. It works from the outermost step
// inwards. An image is an operand with a value for each element, and a coefficient has one for each channel.
class Matcher {
 public:
  explicit Matcher(const ExpressionNode& root) : grid_(root.grid), dtype_(root.dtype) {}

  // Takes the activation from a step that applies or differentiates one. Its last two operands are the parameters.
  bool match_activation(const ExpressionNode& node) {
    const Expression& first = node.operands[node.operands.size() - 2];
    const Expression& second = node.operands.back();
    form.act = {node.act, first->value, second->value};
    if (node.act != Act::leaky)
      return first->kind == ExpressionNode::constant && second->kind == ExpressionNode::constant;
    if (!is_coefficient(first) || is_per_sample(first)) return false;
    form.slopes = values_of(first, 0, 1);
    return true;
  }

  // Matches all that lies inside the activation, and returns the complete form.
  std::optional<FastForm> match_input(Expression node) {
    // A norm's gradient ends with addend * addend_scale + v. The steps inside that are not rounded to bf16.
    at::ScalarType inner_dtype = dtype_;
    if (form.act.kind == Act::none && node->is_step(Op::multiply_add) && is_image(node->operands[0]) &&
        is_coefficient(node->operands[1])) {
      form.addend = node->operands[0]->memory;
      addend_scale_ = node->operands[1];
      node = node->operands[2];
      inner_dtype = at::kFloat;
    }
    if (node->is_step(Op::normalize) && node->dtype == inner_dtype) {
      mean_ = node->operands[1];
      scale_ = node->operands[2];
      shift_ = node->operands[3];
      if (!is_coefficient(mean_) || !is_coefficient(scale_) || !is_coefficient(shift_)) return std::nullopt;
      form.is_norm = true;
      node = node->operands[0];
    } else if (!addend_scale_) {
      // `x * scale + shift` would round once, where the user's product and sum each round. So a term that follows a
      // product becomes the offset, which is a separate step.
      const Expression term = take_coefficient(node, Op::add);
      scale_ = take_coefficient(node, Op::multiply);
      if (scale_) {
        offset_ = term;
      } else {
        shift_ = term;
      }
    }
    if (!is_image(node)) return std::nullopt;
    form.x = node->memory;
    form.x_node = node;
    const bool is_plain_read = !scale_ && !shift_ && !addend_scale_ && form.act.kind == Act::none;
    if (!is_plain_read) fill_coefficients();
    return std::move(form);
  }

  FastForm form;

 private:
  void fill_coefficients() {
    const bool per_sample =
        std::ranges::any_of(std::array{mean_, scale_, shift_, offset_, addend_scale_}, is_per_sample);
    const int64_t sets = per_sample ? grid_.sizes[0] : 1;
    form.sample_stride = per_sample ? grid_.channels() : 0;
    form.mean = values_of(mean_, 0, sets);
    form.scale = values_of(scale_, 1, sets);
    form.shift = values_of(shift_, -0.f, sets);  // adding -0 changes nothing, whereas adding 0 turns -0 into 0
    if (offset_) form.offset = values_of(offset_, 0, sets);
    if (addend_scale_) form.addend_scale = values_of(addend_scale_, 0, sets);
  }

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

  // If `node` applies `op` to a coefficient and another operand, returns the coefficient and sets `node` to the other.
  Expression take_coefficient(Expression& node, Op op) const {
    if (!node->is_step(op) || node->dtype != dtype_) return nullptr;
    for (const int i : {1, 0}) {
      Expression coefficient = node->operands[i];
      if (!is_coefficient(coefficient)) continue;
      node = node->operands[1 - i];
      return coefficient;
    }
    return nullptr;
  }

  // Returns a coefficient as [set][channel] in f32. A null node gives `missing` everywhere.
  std::vector<float> values_of(const Expression& node, float missing, int64_t sets) const {
    const int64_t channels = grid_.channels();
    std::vector<float> values(sets * channels + kernels::kChannelSlack);
    if (!node || node->kind == ExpressionNode::constant) {
      std::fill_n(values.begin(), sets * channels, node ? node->value : missing);
      return values;
    }
    const kernels::Array array = *grid_.array_of(node->memory);
    const auto copy = [&]<class T>(const T* from) {
      for (int64_t set = 0; set < sets; set++) {
        const T* const row = from + set * array.sample_stride;
        for (int64_t c = 0; c < channels; c++) values[set * channels + c] = row[c * array.channel_stride];
      }
    };
    if (node->dtype == at::kFloat) {
      copy(static_cast<const float*>(array.data));
    } else {
      copy(static_cast<const at::BFloat16*>(array.data));
    }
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

// Whether the activation's result is positive exactly where its input is: a ReLU, or a leaky one with no negative
// slope.
bool keeps_sign(const FastForm& form) {
  if (form.act.kind == Act::clamp) return form.act.first == 0 && std::isnan(form.act.second);
  return form.act.kind == Act::leaky && std::ranges::min(form.slopes) >= 0;
}

// Whether a bf16 step can skip its rounding, because it only picks among operands that bf16 holds exactly.
bool needs_no_rounding(const ExpressionNode& node) {
  const auto fits_bf16 = [](const Expression& operand) {
    if (operand->kind != ExpressionNode::constant) return operand->dtype != at::kFloat;
    return std::isnan(operand->value) || at::BFloat16(operand->value) == operand->value;
  };
  const bool picks = node.op == Op::copy || (node.op >= Op::maximum && node.op <= Op::select) || node.act == Act::clamp;
  return picks && std::ranges::all_of(node.operands, fits_bf16);
}

// Collects the channels at which a part of any concatenation ends. The node's channels begin at `first`.
void add_boundaries(const ExpressionNode& node, int64_t first, std::vector<int64_t>& boundaries,
                    std::vector<std::pair<const ExpressionNode*, int64_t>>& seen) {
  if (node.operands.empty() || std::ranges::count(seen, std::pair(&node, first))) return;
  seen.emplace_back(&node, first);
  for (const Expression& operand : node.operands) {
    add_boundaries(*operand, first, boundaries, seen);
    if (node.kind != ExpressionNode::concatenation) continue;
    first += operand->sizes()[1];
    boundaries.push_back(first);
  }
}

// Appends the nodes that are not yet listed, each after its operands.
void add_in_order(const ExpressionNode* node, c10::SmallVector<const ExpressionNode*, 16>& nodes) {
  if (std::ranges::count(nodes, node)) return;
  for (const Expression& operand : node->operands) add_in_order(operand.get(), nodes);
  nodes.push_back(node);
}

// A program numbers its values in this order: constants, arrays, steps.
int section_of(const ExpressionNode* node) {
  if (node->kind == ExpressionNode::constant) return 0;
  return node->kind == ExpressionNode::step ? 2 : 1;
}

// The node is a buffer or a bit mask.
kernels::Array array_for(const ExpressionNode& node, const Grid& grid) {
  if (node.kind == ExpressionNode::buffer) return grid.array_of(node.memory).value();
  return {node.memory.const_data_ptr(),   kernels::Dtype::bit, node.first_bit,
          grid.pixels() * node.bit_pitch, node.bit_pitch,      1};
}

}  // namespace

std::optional<FastForm> FastForm::of(const Expression& root) {
  Matcher matcher(*root);
  if (!root->is_step(Op::activate)) return matcher.match_input(root);
  if (!matcher.match_activation(*root)) return std::nullopt;
  return matcher.match_input(root->operands[0]);
}

std::optional<FastForm> FastForm::differentiated_by(const ExpressionNode& derivative) {
  Matcher matcher(derivative);
  if (!matcher.match_activation(derivative)) return std::nullopt;
  const Expression& saved = derivative.operands[1];
  if (!saved->is_step(Op::activate)) return matcher.match_input(saved);
  // ReLU and an in-place leaky ReLU save their result and not their input. Their derivative is the same at both.
  if (!keeps_sign(matcher.form) || saved->dtype != derivative.dtype) return std::nullopt;
  auto form = of(saved);
  if (!form || !same_activation(*form, matcher.form)) return std::nullopt;
  return form;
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
    if (channels.count) add(slice_channels(values, channels), stored, part, channels, may_be_fast);
  }
}

void Programs::add(at::ArrayRef<Expression> values, size_t stored, const Grid& grid, kernels::Range channels,
                   bool may_be_fast) {
  c10::SmallVector<const ExpressionNode*, 16> nodes;
  for (const Expression& value : values) add_in_order(value.get(), nodes);
  TORCH_INTERNAL_ASSERT(nodes.size() <= kernels::Program::kMostValues);
  std::ranges::stable_sort(nodes, {}, section_of);
  const auto number_of = [&](const Expression& node) { return std::ranges::find(nodes, node.get()) - nodes.begin(); };
  std::array<size_t, kernels::Program::kMostValues> last_use{};  // for each value, the number of its last reader
  for (size_t i = 0; i < nodes.size(); i++) {
    for (const Expression& operand : nodes[i]->operands) last_use[number_of(operand)] = i;
  }
  kernels::Program& program = programs_.emplace_back(channels);
  for (size_t i = 0; i < values.size(); i++) {
    auto& outputs = i < stored ? program.stored : program.summed;
    outputs.push_back(number_of(values[i]));
    last_use[number_of(values[i])] = nodes.size();  // an output is read after all steps
  }

  // The evaluator holds a block of each value in a slot. The arrays take the first slots, and each step takes the
  // lowest further one whose value is no longer needed.
  std::array<size_t, kernels::Program::kMostValues> taken_until{};
  for (size_t i = 0; i < nodes.size(); i++) {
    const ExpressionNode& node = *nodes[i];
    if (node.kind == ExpressionNode::constant) {
      program.constants.push_back(node.value);
    } else if (node.kind == ExpressionNode::step) {
      uint8_t slot = program.arrays.size();
      while (taken_until[slot] > i) slot++;
      taken_until[slot] = last_use[i];
      const bool rounds = node.dtype == at::kBFloat16 && !needs_no_rounding(node);
      kernels::Program::Step& lowered = program.steps.emplace_back(node.op, node.act, rounds, slot);
      // Every step has the same number of operands. Those that it does not use repeat the first ones.
      for (size_t k = 0; k < lowered.operands.size(); k++)
        lowered.operands[k] = number_of(node.operands[k % node.operands.size()]);
    } else {
      memory_.push_back(node.memory);
      program.arrays.push_back(array_for(node, grid));
    }
  }
  if (!may_be_fast) return;
  if (auto form = FastForm::of(values.back())) {
    forms_.push_back(*std::move(form));
    program.fast = forms_.back().raw();
  }
}

bool Programs::join_samples(int64_t pixels) {
  const auto has_even_pixels = [&](const kernels::Array& array) {
    return pixels == 1 || array.sample_stride == array.pixel_stride * pixels;
  };
  for (const kernels::Program& program : programs_) {
    const bool has_per_sample_coefficients = program.fast && program.fast->sample_stride;
    if (has_per_sample_coefficients || !std::ranges::all_of(program.arrays, has_even_pixels)) return false;
  }
  if (pixels == 1) {  // the samples become the pixels
    for (kernels::Program& program : programs_) {
      for (kernels::Array& array : program.arrays) array.pixel_stride = array.sample_stride;
    }
  }
  return true;
}

}  // namespace mkldnn_ext
