#include "dispatch/rules.h"

#include <set>

namespace mkldnn_ext {
namespace {

// Names are ATen's, without overloads.
using Names = std::set<std::string_view>;

const std::map<Rule::Kind, Names> kKinds{
    {Rule::identity,
     {"_backward", "_version", "data", "is_leaf", "output_nr", "requires_grad_", "retain_grad", "retains_grad",
      "set_data", "_has_compatible_shallow_copy_type"}},
    {Rule::refused,
     {"as_strided", "as_strided_", "as_strided_copy", "as_strided_scatter", "is_set_to", "resize_", "resize_as_",
      "set_", "to_sparse", "to_sparse_bsc", "to_sparse_bsr", "to_sparse_csc", "to_sparse_csr", "view_as_complex"}},
    {Rule::detach, {"detach"}},
    {Rule::detach_in_place, {"detach_"}},
    {Rule::to_dense, {"to_dense", "_to_dense", "to_mkldnn_backward"}},
    {Rule::to_mkldnn, {"to_mkldnn"}},
    {Rule::view, {"view", "view_as"}},
    {Rule::dense, {"_mkldnn_reshape"}},
};

const Names kConvolutions{"conv1d", "conv2d", "conv3d", "conv_transpose1d", "conv_transpose2d", "conv_transpose3d"};

const Names kDensifying{"adaptive_avg_pool1d",
                        "adaptive_avg_pool2d",
                        "adaptive_avg_pool3d",
                        "adaptive_max_pool1d",
                        "adaptive_max_pool2d",
                        "adaptive_max_pool3d",
                        "avg_pool1d",
                        "avg_pool2d",
                        "avg_pool3d",
                        "batch_norm",
                        "celu",
                        "celu_",
                        "elu",
                        "elu_",
                        "gelu",
                        "group_norm",
                        "hardsigmoid",
                        "hardsigmoid_",
                        "hardswish",
                        "hardswish_",
                        "hardtanh",
                        "hardtanh_",
                        "instance_norm",
                        "leaky_relu",
                        "leaky_relu_",
                        "log_sigmoid",
                        "log_softmax",
                        "max_pool1d",
                        "max_pool2d",
                        "max_pool2d_with_indices",
                        "max_pool3d",
                        "max_pool3d_with_indices",
                        "mish",
                        "mish_",
                        "pad",
                        "relu",
                        "relu6",
                        "relu6_",
                        "relu_",
                        "selu",
                        "selu_",
                        "sigmoid",
                        "silu",
                        "silu_",
                        "softmax",
                        "softplus",
                        "tanh"};

const Names kUpdates{"_foreach_add_",  "_foreach_addcdiv_",
                     "_foreach_lerp_", "_foreach_mul_",
                     "_foreach_sub_",  "_fused_adagrad_",
                     "_fused_adam_",   "_fused_adamw_",
                     "_fused_sgd_",    "add_",
                     "addcdiv_",       "lerp",
                     "lerp_",          "mul",
                     "mul_",           "sub_"};

const Names kContiguousOnly{"_scaled_dot_product_flash_attention_for_cpu", "nll_loss2d", "nll_loss_nd"};

const Names kParameters{"weight", "bias", "running_mean", "running_var"};

// Each gradient has the layout of its own tensor; these are argument numbers.
const std::map<std::string_view, std::array<int, 3>> kGradientOwners{
    {"mkldnn_ext::mkldnn_convolution_backward", {0, 2, 2}},
    {"mkldnn_ext::mkldnn_convolution_backward_input", {1, 1, 1}},
    {"mkldnn_ext::mkldnn_convolution_backward_weights", {0, 0, 0}},
    {"aten::convolution_backward", {1, 2, 2}},
};

Rule make_rule(const c10::OperatorHandle& op) {
  const c10::FunctionSchema& schema = op.schema();
  const std::string_view qualified = schema.name();
  const std::string_view name = qualified.starts_with("aten::") ? qualified.substr(6) : "";
  const std::string full_name = toString(op.operator_name());
  Rule rule;
  rule.name = op.operator_name();
  if (name.starts_with("mkldnn_") || name.starts_with("_mkldnn_") || qualified.starts_with("mkldnn::") ||
      qualified.starts_with("mkldnn_prepacked::") || qualified.starts_with("mkl::") ||
      qualified.starts_with("onednn::")) {
    rule.kind = Rule::stock;
  }
  if (qualified.starts_with("_mkldnn_ext::") && qualified != "_mkldnn_ext::convolve") rule.kind = Rule::identity;
  for (const auto& [kind, names] : kKinds) {
    if (names.contains(name) && schema.overload_name() != "dtype" && schema.overload_name() != "out") rule.kind = kind;
  }
  if (const auto found = routes().find(full_name); found != routes().end()) rule.route = found->second;
  rule.reading = reading_of(op);
  // Stock's _mkldnn_reshape shares a raw pointer without its owner, so it must never see our memory.
  if (full_name == "aten::_mkldnn_reshape")
    rule.substitute = c10::Dispatcher::singleton().findSchemaOrThrow("aten::reshape", "");
  const bool convolves = kConvolutions.contains(name), functional = !schema.is_mutable();
  rule.updates = kUpdates.contains(name) && schema.overload_name().find("out") == std::string::npos;
  rule.densifies = convolves || name == "linear" || name == "prelu" || kDensifying.contains(name);
  rule.needs_contiguous = kContiguousOnly.contains(name);
  rule.returns_view = (!schema.returns().empty() && schema.returns()[0].alias_info() && functional) ||
                      rule.substitute || name == "type_as";

  uint64_t operands = 0;
  for (size_t i = 0; i < std::min<size_t>(schema.arguments().size(), 64); i++) {
    const c10::Argument& argument = schema.arguments()[i];
    const c10::AliasInfo* alias = argument.alias_info();
    const bool writes =
        alias && (alias->isWrite() || std::ranges::any_of(alias->containedTypes(), &c10::AliasInfo::isWrite));
    if (writes) rule.written |= uint64_t{1} << i;
    if (!writes && argument.name().starts_with("running_")) rule.statistics |= uint64_t{1} << i;
    if (argument.name() == "layout") rule.layout_argument = i;
    if (i == 0 ? name != "embedding" : !kParameters.contains(argument.name()) && !rule.returns_view)
      operands |= uint64_t{1} << i;
  }
  rule.casts = cast_rule(schema, rule.written, rule.statistics);
  const auto owners = kGradientOwners.find(qualified);
  for (int i = 0; i < 3; i++)
    rule.sets_layout[i] = owners == kGradientOwners.end() ? operands : uint64_t{1} << owners->second[i];
  if (qualified.starts_with("mkldnn_ext::")) rule.densifies = rule.written == 0;  // a sparse buffer is an error
  return rule;
}

}  // namespace

const Rule& rule_for(const c10::OperatorHandle& op) {
  thread_local std::unordered_map<c10::OperatorHandle, Rule> rules;
  Rule& rule = rules[op];
  if (rule.name != op.operator_name()) rule = make_rule(op);  // a deleted operator's handle can be reused
  return rule;
}

std::vector<std::string> watched_operators() {
  std::set<std::string> names{"aten::convolution_backward",
                              "aten::empty.memory_format",
                              "aten::mkldnn_convolution",
                              "aten::reshape",
                              "aten::reshape_as",
                              "aten::ravel",
                              "aten::flatten.using_ints",
                              "mkldnn::_get_mkldnn_serialized_md",
                              "mkldnn::_is_mkldnn_bf16_supported"};
  for (const auto& [name, route] : routes()) {
    if (name.starts_with("aten::")) names.insert(name);
  }
  for (const c10::OperatorName& op : c10::Dispatcher::singleton().getAllOpNames()) {
    for (const auto kind :
         {Rule::detach, Rule::detach_in_place, Rule::to_dense, Rule::to_mkldnn, Rule::view, Rule::dense}) {
      if (op.name.starts_with("aten::") && kKinds.at(kind).contains(op.name.substr(6)) && op.overload_name != "out")
        names.insert(toString(op));
    }
  }
  return {names.begin(), names.end()};
}

}  // namespace mkldnn_ext
