// The layers that oneDNN gets. The limits come from test/support/sweep_onednn.py, and keep well clear of what it finds
// in oneDNN 3.12.
#include "kernels/conv/onednn/plan.h"
#include "kernels/conv/planner/search.h"

namespace mkldnn_ext::kernels {

// Results are wrong if the layer is dilated or a side is about as short as the kernel, and compiling a long depthwise
// kernel never ends.
static bool is_safe_in_bf16(const Problem& p) {
  const Window& w = p.window;
  for (int d = 0; d < 3; d++) {
    const int64_t kernel = w.kernel[d];
    if (w.dilation[d] > 1 || kernel > 7 || w.padding[d] >= kernel || w.stride[d] > std::max<int64_t>(kernel, 2))
      return false;
    if ((kernel > 1 || w.stride[d] > 1) && p.x_size[d] <= std::max<int64_t>(kernel, 3)) return false;
  }
  return p.groups == 1 || p.x_channels > p.groups;
}

void search_onednn(Search& s) {
  const Problem& p = s.p;
  const Machine& m = s.m;
  const Window& w = p.window;
  if (!p.allows_onednn || p.onednn_precision > p.precision) return;
  // With both a stride and a dilation the weight gradient can be wrong, in any order and dtype.
  if (volume(w.stride) > 1 && volume(w.dilation) > 1) return;
  for (int d = 0; d < 3; d++) {  // its padding is the same on both sides
    const int64_t room = p.x_size[d] + 2 * w.padding[d] - (w.kernel[d] - 1) * w.dilation[d] - 1;
    if (room < 0 || room / w.stride[d] + 1 != p.y_size[d]) return;
    if (w.padding[d] > p.x_size[d] && p.wanted_method != "oneDNN")
      return;  // such padding can corrupt the heap, in any order
  }
  const bool forward = p.pass == Pass::forward;
  const double bf16_speed = forward ? m.onednn_bf16_forward : m.onednn_bf16_gradients;
  const bool is_safe = is_safe_in_bf16(p), bf16 = p.bf16 && bf16_speed > 0 && is_safe;
  const bool rounds = m.bf16_matrix_instructions && bf16_speed > 0 && p.onednn_precision == Precision::bf16;
  if (rounds && !is_safe) return;
  const double width = std::max(p.inputs() * m.vectors(p.results()), p.results() * m.vectors(p.inputs()));
  const double vectors = (s.x.pixels * m.vectors(p.x_channels) + s.y.pixels * m.vectors(p.y_channels)) / (1 + bf16);
  // Narrow groups that are not depthwise fall to its general kernel, which takes three times as long.
  const bool is_general = p.groups > 1 && !p.is_depthwise() && std::min(p.inputs(), p.results()) < m.lanes / 2;
  const double weights = p.taps() * p.groups * width * (is_general ? 3 : 1);
  s.explore({}, {}, [&](const Search::Point&, Estimate& e) {
    Work work(s);
    (forward ? work.onednn_fma : work.onednn_gradient_fma) = s.y.pixels * weights / (rounds || bf16 ? bf16_speed : 1);
    // Its operands are reordered or widened, and a neighbouring norm needs passes of its own.
    work.onednn_memory =
        vectors * (1 + !onednn_takes_channels_last(w) + (p.bf16 && !bf16) + (p.x.terms + p.y.terms > 0));
    work.pack(2 * weights);
    e.main_region(16 * m.threads, work);
    e.serial.onednn_calls = 1;
    e.handicap = 1.3;  // its time is the hardest to foresee
    return std::optional(Plan{bf16 ? Format::bf16 : Format::f32});
  });
}

}  // namespace mkldnn_ext::kernels
