#include "dispatch/reading.h"

#include <map>
#include <sstream>

namespace mkldnn_ext {
namespace {

// ATen's names, without overloads. A name covers its in-place variant, and an image operator's backward.
const std::pair<Reading, const char*> kLists[] = {
    {{Reading::passes},
     "_reshape_alias _unsafe_view alias as_strided broadcast_to chunk contiguous detach diagonal expand expand_as "
     "flatten mT moveaxis movedim narrow numpy_T permute ravel reshape reshape_as select slice split split_with_sizes "
     "squeeze swapaxes swapdims t to transpose type_as unbind unflatten unfold unsafe_chunk unsafe_split "
     "unsafe_split_with_sizes unsqueeze view view_as"},
    {{Reading::passes},
     "empty_like full_like is_same_size new_empty new_empty_strided new_full new_ones new_zeros ones_like rand_like "
     "randn_like zeros_like"},
    {{Reading::passes},
     "adaptive_avg_pool1d adaptive_max_pool1d alpha_dropout avg_pool1d concat concatenate dropout "
     "feature_alpha_dropout "
     "feature_dropout layer_norm linear log_softmax matmul max_pool1d_with_indices max_pool2d max_pool3d pad prelu "
     "softmax sum_to_size"},
    // Those that lack torch's `pointwise` tag.
    {{Reading::pointwise},
     "_prelu_kernel _prelu_kernel_backward copy elu_backward fill gelu hardshrink_backward hardsigmoid_backward "
     "hardswish hardswish_backward hardtanh_backward leaky_relu_backward mish mish_backward "
     "softplus_backward softshrink_backward threshold zero"},
    {{.kind = Reading::pointwise, .first_sets_order = true}, "add div mul sub"},
    {{Reading::copies}, "_to_copy clone"},
    {{Reading::reduces},
     "addmm all amax amin aminmax any argmax argmin bmm linalg_vector_norm max mean min mm std std_mean sum var "
     "var_mean"},
    {{Reading::rows}, "_log_softmax _softmax native_layer_norm native_layer_norm_backward"},
    {{Reading::image}, "cat constant_pad_nd"},
    {{Reading::image, 4},
     "_adaptive_avg_pool2d _upsample_bicubic2d_aa _upsample_bilinear2d_aa _upsample_nearest_exact2d "
     "adaptive_avg_pool2d "
     "adaptive_max_pool2d avg_pool2d channel_shuffle max_pool2d_with_indices pixel_shuffle pixel_unshuffle "
     "reflection_pad2d replication_pad2d upsample_bicubic2d upsample_bilinear2d upsample_nearest2d"},
    {{Reading::image, 5},
     "_upsample_nearest_exact3d max_pool3d_with_indices reflection_pad3d replication_pad3d upsample_nearest3d "
     "upsample_trilinear3d"},
    // Tagged as pointwise, but their results are not laid out as an elementwise kernel's are.
    {{Reading::closes}, "equal masked_fill mvlgamma"},
};

std::optional<Reading> listed(const std::string& name) {
  static const auto table = [] {
    std::map<std::string, Reading> result;
    for (const auto& [reading, names] : kLists) {
      std::istringstream words(names);
      for (std::string word; words >> word;) {
        result[word] = result[word + "_"] = reading;
        if (reading.kind == Reading::image) result[word + "_backward"] = reading;
      }
    }
    return result;
  }();
  const auto found = table.find(name);
  return found != table.end() ? std::optional(found->second) : std::nullopt;
}

}  // namespace

Reading reading_of(const c10::OperatorHandle& op) {
  const c10::FunctionSchema& schema = op.schema();
  const std::string& qualified = schema.name();
  // Our convolution and our nodes follow notes themselves.
  if (qualified == "_mkldnn_ext::convolve" || qualified == "_mkldnn_ext::run_node" ||
      qualified.starts_with("mkldnn_ext::mkldnn_convolution"))
    return {Reading::passes};
  if (!qualified.starts_with("aten::") || std::ranges::any_of(schema.arguments(), &c10::Argument::is_out)) return {};

  const bool pointwise = op.hasTag(at::Tag::pointwise) && !op.hasTag(at::Tag::nondeterministic_seeded);
  Reading reading = listed(qualified.substr(6)).value_or(Reading{pointwise ? Reading::pointwise : Reading::closes});
  const bool composite = op.hasKernelForDispatchKey(c10::DispatchKey::CompositeImplicitAutograd) &&
                         !op.hasKernelForDispatchKey(c10::DispatchKey::CPU);
  if (reading.kind != Reading::closes && composite) return {Reading::passes};
  if (reading.kind == Reading::image && qualified.ends_with("_backward"))
    reading.shape_only = schema.argumentIndexWithName("self").value_or(-1);
  return reading;
}

}  // namespace mkldnn_ext
