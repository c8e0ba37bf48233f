#include "dispatch/operator_table.h"

#include <ATen/ExpandUtils.h>

#include <sstream>

namespace mkldnn_ext {
namespace {

using Fields = std::map<std::string, std::string>;

std::map<std::string, Fields> operator_lines;

class Line {
 public:
  explicit Line(const std::string& name) {
    if (const auto found = operator_lines.find(name); found != operator_lines.end()) fields_ = found->second;
  }

  bool has(const char* field) const { return fields_.contains(field); }
  std::string text(const std::string& field) const { return fields_.contains(field) ? fields_.at(field) : ""; }

  std::vector<std::string> words(const std::string& field) const {
    std::istringstream stream(text(field));
    return {std::istream_iterator<std::string>(stream), {}};
  }

  // `names` are those of the enumerators, in their order.
  template <class E>
  void choose(const char* field, std::initializer_list<std::string_view> names, E& value) const {
    if (!has(field)) return;
    const auto found = std::ranges::find(names, text(field));
    TORCH_INTERNAL_ASSERT(found != names.end(), "the operator table has an unknown ", field, ": ", text(field));
    value = static_cast<E>(found - names.begin());
  }

 private:
  Fields fields_;
};

// For the operators of other namespaces than ATen's, and those that torch has made for MKLDNN tensors.
Rule::Kind default_kind(std::string_view name) {
  for (const char* prefix :
       {"aten::mkldnn_", "aten::_mkldnn_", "mkldnn::", "mkldnn_prepacked::", "mkl::", "onednn::"}) {
    if (name.starts_with(prefix)) return Rule::stock;
  }
  return name.starts_with("_mkldnn_ext::") ? Rule::identity : Rule::dense;
}

// A reading hands torch's kernel buffers that other tensors may share, so it must not reach a kernel that writes to
// them.
bool reads_safely(const c10::OperatorHandle& op, const Rule& rule) {
  if (!rule.written && !rule.statistics) return true;
  switch (rule.reading) {
    case Rule::captured:  // no kernel of torch's runs on a buffer
      return true;
    case Rule::pointwise:  // the first operand gets memory of its own, in write_in_place
      return rule.written == 1;
    case Rule::passes:  // it changes only sizes and strides, or it is one of our own operators
      return op.hasTag(at::Tag::inplace_view) || !op.schema().name().starts_with("aten::");
    default:
      return false;
  }
}

void set_reading(const c10::OperatorHandle& op, const Line& line, Rule& rule) {
  using Key = c10::DispatchKey;
  const c10::FunctionSchema& schema = op.schema();
  if (std::ranges::any_of(schema.arguments(), &c10::Argument::is_out)) return;
  if (schema.name().starts_with("aten::") && op.hasTag(at::Tag::pointwise) &&
      !op.hasTag(at::Tag::nondeterministic_seeded))
    rule.reading = Rule::pointwise;
  line.choose("reading", {"materializes", "passes", "captured", "pointwise", "copies", "reduces", "rows", "image"},
              rule.reading);
  const bool is_composite =
      op.hasKernelForDispatchKey(Key::CompositeImplicitAutograd) && !op.hasKernelForDispatchKey(Key::CPU);
  if (!is_composite && !reads_safely(op, rule)) rule.reading = Rule::materializes;
  if (rule.reading != Rule::materializes && is_composite) rule.reading = Rule::passes;
  if (rule.reading == Rule::image && schema.name().ends_with("_backward"))
    rule.shape_only = schema.argumentIndexWithName("self").value_or(-1);
  if (line.has("capture") && !is_composite) rule.capture = &captures().at(line.text("capture"));
}

void set_arguments(const c10::FunctionSchema& schema, const Line& line, Rule& rule) {
  constexpr std::array<std::string_view, 4> kParameters{"weight", "bias", "running_mean", "running_var"};
  uint64_t operands = 0;
  for (size_t i = 0; i < std::min<size_t>(schema.arguments().size(), 64); i++) {
    const c10::Argument& argument = schema.arguments()[i];
    const c10::AliasInfo* alias = argument.alias_info();
    const bool writes =
        alias && (alias->isWrite() || std::ranges::any_of(alias->containedTypes(), &c10::AliasInfo::isWrite));
    if (writes) rule.written |= uint64_t{1} << i;
    if (!writes && argument.name().starts_with("running_")) rule.statistics |= uint64_t{1} << i;
    if (argument.name() == "layout") rule.layout_argument = i;
    if (i == 0 || (!std::ranges::count(kParameters, argument.name()) && !rule.returns_view))
      operands |= uint64_t{1} << i;
  }
  const auto owners = line.words("layout_follows");
  for (size_t i = 0; i < 3; i++)
    rule.sets_layout[i] = owners.empty() ? operands : uint64_t{1} << std::stoi(owners[std::min(i, owners.size() - 1)]);
}

Rule make_rule(const c10::OperatorHandle& op) {
  const c10::FunctionSchema& schema = op.schema();
  const std::string& overload = schema.overload_name();
  const Line line(schema.name());
  Rule rule;
  rule.name = op.operator_name(), rule.kind = default_kind(schema.name());
  if (overload != "dtype" && overload != "out") {
    line.choose("kind",
                {"dense", "stock", "identity", "refused", "detach", "detach_in_place", "to_dense", "to_mkldnn", "view"},
                rule.kind);
    if (line.has("substitute"))
      rule.substitute = c10::Dispatcher::singleton().findSchemaOrThrow(line.text("substitute").c_str(), "");
  }
  line.choose("order", {"unknown", "declared", "swapped", "like_first", "like_second", "contiguous"}, rule.order);
  rule.rank = line.has("rank") ? std::stoi(line.text("rank")) : 0;
  rule.reported = line.text("reported");
  for (const std::string& route : line.words("routes." + overload)) rule.routes.push_back(routes().at(route));
  rule.promotes = line.has("promotes"), rule.needs_mkldnn_input = line.has("needs_mkldnn_input");
  rule.updates = line.has("updates") && overload.find("out") == std::string::npos;
  rule.densifies = line.has("densifies"), rule.needs_contiguous = line.has("needs_contiguous");
  rule.routes_inside = line.has("routes_inside"), rule.uninitialized = line.has("uninitialized");
  rule.returns_view = (!schema.returns().empty() && schema.returns()[0].alias_info() && !schema.is_mutable()) ||
                      rule.substitute || line.has("returns_view");
  set_arguments(schema, line, rule);
  set_reading(op, line, rule);
  CastRule casts{.keeps_dtype = line.has("keeps_dtype"), .is_layer = line.has("is_layer")};
  line.choose("cast", {"none", "promote", "norm", "f32"}, casts.policy);
  rule.casts = cast_rule(schema, casts, rule.written, rule.statistics);
  return rule;
}

}  // namespace

std::optional<Strides> result_strides(const Rule& rule, at::ArrayRef<Tensor> operands) {
  if (rule.order == Rule::like_first || rule.order == Rule::like_second) {
    const Tensor& model = operands[rule.order == Rule::like_second];
    const auto fits = [&](const Tensor& t) { return at::is_expandable_to(t.sizes(), model.sizes()); };
    return std::ranges::all_of(operands, fits) ? std::optional(preserved_strides(model)) : std::nullopt;
  }
  if (rule.order == Rule::contiguous) {
    at::DimVector sizes;
    for (const Tensor& t : operands) sizes = at::infer_size_dimvector(sizes, t.sizes());
    return contiguous_strides(sizes);
  }
  c10::SmallVector<Tensor, 4> ordered(operands.begin(), operands.end());
  if (rule.order == Rule::swapped) std::ranges::rotate(ordered, ordered.begin() + 1);
  const Strides strides = pointwise_strides(ordered);
  std::ranges::reverse(ordered);
  const bool is_known = rule.order != Rule::unknown || ordered.size() == 1 || pointwise_strides(ordered) == strides;
  return is_known ? std::optional(strides) : std::nullopt;
}

void define_operator(std::string name, c10::Dict<std::string, std::string> fields) {
  Fields& line = operator_lines[std::move(name)];
  for (const auto& field : fields) line[field.key()] = field.value();
}

const Rule& rule_for(const c10::OperatorHandle& op) {
  thread_local std::unordered_map<c10::OperatorHandle, Rule> rules;
  Rule& rule = rules[op];
  if (rule.name != op.operator_name()) rule = make_rule(op);  // a deleted operator's handle can be reused
  return rule;
}

}  // namespace mkldnn_ext
