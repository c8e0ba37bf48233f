#include "dispatch/operator_table.h"

#include <ATen/ExpandUtils.h>

namespace mkldnn_ext {
namespace {

std::map<std::string, Line> operator_lines;

// torch's own libraries, and ours. Their collectives write after they return, so a copy of an operand would lose the
// values.
constexpr auto kTorchNamespaces = std::to_array<std::string_view>({"_c10d_functional",
                                                                   "_c10d_functional_autograd",
                                                                   "_dtensor",
                                                                   "_mkldnn_ext",
                                                                   "_quantized",
                                                                   "aten",
                                                                   "c10d",
                                                                   "c10d_functional",
                                                                   "debugprims",
                                                                   "export",
                                                                   "fsdp",
                                                                   "inductor",
                                                                   "mkl",
                                                                   "mkldnn",
                                                                   "mkldnn_ext",
                                                                   "mkldnn_prepacked",
                                                                   "onednn",
                                                                   "prim",
                                                                   "prims",
                                                                   "quantized",
                                                                   "quantized_decomposed",
                                                                   "rngprims",
                                                                   "symm_mem"});

// The names of the operators that torch has made for MKLDNN tensors begin with one of these.
constexpr auto kMkldnnPrefixes = std::to_array<std::string_view>(
    {"aten::mkldnn_", "aten::_mkldnn_", "mkldnn::", "mkldnn_prepacked::", "mkl::", "onednn::"});

// Arguments with these names belong to a layer. They do not make its result an MKLDNN tensor.
constexpr auto kParameterNames = std::to_array<std::string_view>({"weight", "bias", "running_mean", "running_var"});

std::string_view namespace_of(std::string_view name) { return name.substr(0, name.find("::")); }

bool is_listed(const auto& names, std::string_view name) { return std::ranges::find(names, name) != names.end(); }

void set_name(const c10::OperatorHandle& op, Rule& rule) {
  rule.name = op.operator_name();
  const std::string& name = rule.name.name;
  const std::string_view library = namespace_of(name);
  rule.short_name = name.substr(name.find("::") + 2);
  rule.is_aten = library == "aten";
  rule.is_ours = library == "mkldnn_ext" || library == "_mkldnn_ext";
  rule.is_backward = name.ends_with("_backward");
}

// Clears the fields of the line that are meant for other overloads.
void select_overload(const std::string& overload, Rule& rule) {
  if (!is_listed(rule.overloads, overload)) rule.routes.clear();
  if (!rule.captured_overloads.empty() && !is_listed(rule.captured_overloads, overload)) rule.capture = nullptr;
  if (overload.find("out") != std::string::npos) rule.updates = false;
  if (overload == "dtype" || overload == "out") {  // `view.dtype`, for example, is no view of another shape
    rule.kind = MkldnnKind::by_default;
    rule.substitute.reset();
  }
}

MkldnnKind default_kind(std::string_view name) {
  const auto is_prefix = [&](std::string_view prefix) { return name.starts_with(prefix); };
  if (std::ranges::any_of(kMkldnnPrefixes, is_prefix)) return MkldnnKind::stock;
  return namespace_of(name) == "_mkldnn_ext" ? MkldnnKind::identity : MkldnnKind::dense;
}

bool is_written(const c10::Argument& argument) {
  const c10::AliasInfo* const alias = argument.alias_info();
  return alias && (alias->isWrite() || std::ranges::any_of(alias->containedTypes(), &c10::AliasInfo::isWrite));
}

void set_arguments(const c10::FunctionSchema& schema, Rule& rule) {
  const bool returns_alias = !schema.returns().empty() && schema.returns()[0].alias_info() && !schema.is_mutable();
  rule.returns_view |= returns_alias || rule.substitute.has_value();
  uint64_t operands = 0;
  for (size_t i = 0; i < std::min(schema.arguments().size(), kArgumentBits); i++) {
    const c10::Argument& argument = schema.arguments()[i];
    if (is_written(argument)) {
      rule.written |= argument_bit(i);
    } else if (argument.name().starts_with("running_")) {
      rule.statistics |= argument_bit(i);
    }
    if (argument.name() == "layout") rule.layout_argument = i;
    // A view takes its layout from the first argument alone.
    if (i == 0 || (!rule.returns_view && !is_listed(kParameterNames, argument.name()))) operands |= argument_bit(i);
  }
  const std::vector<int>& follows = rule.layout_follows;
  for (size_t i = 0; i < rule.layout_sources.size(); i++)
    rule.layout_sources[i] = follows.empty() ? operands : argument_bit(follows[std::min(i, follows.size() - 1)]);
}

// A reading hands torch's kernel buffers that other tensors may share. So it is safe for an operator that writes only
// if something else protects those buffers.
bool is_reading_safe(const c10::OperatorHandle& op, const Rule& rule) {
  if (!rule.written && !rule.statistics) return true;
  switch (rule.reading) {
    case Reading::capture_only:  // no kernel of torch's runs on a buffer
      return true;
    case Reading::pointwise:  // write_in_place gives the first operand private memory
      return rule.written == argument_bit(0);
    case Reading::pass_through:  // it changes only sizes and strides, or it is one of our own operators
      return op.hasTag(at::Tag::inplace_view) || !rule.is_aten;
    default:
      return false;
  }
}

void set_reading(const c10::OperatorHandle& op, Rule& rule) {
  using Key = c10::DispatchKey;
  const c10::FunctionSchema& schema = op.schema();
  if (std::ranges::any_of(schema.arguments(), &c10::Argument::is_out)) {
    rule.reading = Reading::materialized;
    rule.capture = nullptr;
    return;
  }
  if (rule.reading == Reading::by_default) {
    const bool is_pointwise =
        rule.is_aten && op.hasTag(at::Tag::pointwise) && !op.hasTag(at::Tag::nondeterministic_seeded);
    rule.reading = is_pointwise ? Reading::pointwise : Reading::materialized;
  }
  const bool is_composite =
      op.hasKernelForDispatchKey(Key::CompositeImplicitAutograd) && !op.hasKernelForDispatchKey(Key::CPU);
  if (is_composite) {  // the operators that it calls reach the guard one by one
    if (rule.reading != Reading::materialized) rule.reading = Reading::pass_through;
    rule.capture = nullptr;
  } else if (!is_reading_safe(op, rule)) {
    rule.reading = Reading::materialized;
  }
  if (rule.reading == Reading::image && rule.is_backward)
    rule.shape_only_argument = schema.argumentIndexWithName("self").value_or(-1);
}

void set_cast(const c10::FunctionSchema& schema, Rule& rule) {
  using Policy = CastRule::Policy;
  CastRule& cast = rule.cast;
  const bool fills_out = !schema.arguments().empty() && schema.arguments().back().is_out();
  if (cast.policy == Policy::none && is_castable_foreign(schema)) cast.policy = Policy::foreign;
  // Most kernels refuse an `out=` tensor whose dtype is not the result's. A `dtype_out` overload is told that dtype.
  if (fills_out && rule.is_aten && schema.overload_name() != "dtype_out" && cast.policy != Policy::f32)
    cast.policy = Policy::promote;
  cast.is_layer &= !schema.is_mutable();
  cast.is_loss = schema.name().find("loss") != std::string::npos;
  cast.in_place = schema.name().ends_with('_') && !fills_out;
  cast.per_element = schema.name().starts_with("aten::_foreach_");
  cast.written = rule.written;
  // Many extensions write to an argument without declaring it.
  cast.maybe_written = cast.policy == Policy::foreign ? ~uint64_t{0} : rule.statistics;
  if (rule.is_aten) cast.dtype_argument = schema.argumentIndexWithName("dtype").value_or(-1);
}

Rule make_rule(const c10::OperatorHandle& op) {
  const c10::FunctionSchema& schema = op.schema();
  Rule rule;
  const auto line = operator_lines.find(schema.name());
  if (line != operator_lines.end()) static_cast<Line&>(rule) = line->second;
  set_name(op, rule);
  select_overload(schema.overload_name(), rule);
  if (rule.kind == MkldnnKind::by_default) rule.kind = default_kind(schema.name());
  set_arguments(schema, rule);
  set_reading(op, rule);
  set_cast(schema, rule);
  return rule;
}

}  // namespace

void define_operator(std::string name, Line line) { operator_lines[std::move(name)] = std::move(line); }

const Rule& rule_for(const c10::OperatorHandle& op) {
  thread_local std::unordered_map<c10::OperatorHandle, Rule> rules;
  Rule& rule = rules[op];
  if (rule.name != op.operator_name()) rule = make_rule(op);  // a deleted operator's handle can be reused
  return rule;
}

bool is_castable_foreign(const c10::FunctionSchema& schema) {
  if (is_listed(kTorchNamespaces, namespace_of(schema.name()))) return false;
  // An operator that neither returns nor declares a write is called for an effect that the schema does not show.
  if (schema.returns().empty() && !schema.is_mutable()) return false;
  const auto is_object_or_view = [](const c10::Argument& value) {
    const bool is_view = value.alias_info() && !value.alias_info()->isWrite();
    return is_view || value.type()->kind() == c10::TypeKind::ClassType;
  };
  return std::ranges::none_of(schema.arguments(), is_object_or_view) &&
         std::ranges::none_of(schema.returns(), is_object_or_view);
}

std::optional<Strides> result_strides(const Rule& rule, at::ArrayRef<Tensor> operands) {
  if (rule.order == ResultOrder::like_first || rule.order == ResultOrder::like_second) {
    const Tensor& model = operands[rule.order == ResultOrder::like_first ? 0 : 1];
    const auto fits = [&](const Tensor& t) { return at::is_expandable_to(t.sizes(), model.sizes()); };
    if (!std::ranges::all_of(operands, fits)) return std::nullopt;
    return preserved_strides(model);
  }
  if (rule.order == ResultOrder::contiguous) {
    at::DimVector sizes;
    for (const Tensor& t : operands) sizes = at::infer_size_dimvector(sizes, t.sizes());
    return contiguous_strides(sizes);
  }
  c10::SmallVector<Tensor, 4> ordered(operands.begin(), operands.end());
  if (rule.order == ResultOrder::swapped) std::ranges::rotate(ordered, ordered.begin() + 1);
  Strides strides = pointwise_strides(ordered);
  if (rule.order == ResultOrder::unknown && ordered.size() > 1) {
    // The strides are known after all if it makes no difference which operand wins.
    std::ranges::reverse(ordered);
    if (pointwise_strides(ordered) != strides) return std::nullopt;
  }
  return strides;
}

}  // namespace mkldnn_ext
