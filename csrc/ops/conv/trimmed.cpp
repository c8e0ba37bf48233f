#include "ops/conv/trimmed.h"

namespace mkldnn_ext {

Trimmed::Trimmed(const Geometry& g, Flags flags) : geometry(g) {
  for (size_t d = 0; d < g.rank(); d++) {
    const int64_t before = std::max<int64_t>(g.padding[d] - (g.y[d + 2] - 1) * g.stride[d], 0) / g.dilation[d];
    const int64_t end = std::min(g.weight[d + 2], ceil_div(g.padding[d] + g.x[d + 2], g.dilation[d]));
    first.push_back(std::min(before, end - 1));
    geometry.weight[d + 2] = end - first[d];
    geometry.padding[d] -= first[d] * g.dilation[d];
  }
  // Unless a quarter of the taps go, copying the weights does not pay.
  if (flags.onednn || 4 * c10::multiply_integers(geometry.weight) > 3 * c10::multiply_integers(g.weight)) {
    geometry = g;
    first.clear();
  }
}

template <class T>
void Trimmed::copy_taps(const Tensor& whole, const Tensor& live, bool to_whole) const {
  const kernels::Extent all = extent_of(whole.sizes().slice(2)), kept = geometry.window().kernel,
                        start = extent_of(first, 0);
  const int64_t inner = whole.is_contiguous() ? 1 : whole.size(1), filters = whole.size(0) * whole.size(1) / inner;
  std::vector<int64_t> places;  // in a whole filter
  for (int64_t t = 0; t < kernels::volume(kept); t++) {
    const kernels::Extent strides = kernels::dense_strides(all, 1);
    const int64_t tap = kernels::dot(start, strides) + kernels::dot(kernels::position_in(kept, t), strides);
    for (int64_t c = 0; c < inner; c++) places.push_back(tap * inner + c);
  }
  const int64_t length = kernels::volume(all) * inner, threads = threads_for(whole.numel()),
                tasks = std::min(filters, 4 * threads);
  T* const large = static_cast<T*>(const_cast<void*>(whole.const_data_ptr()));
  T* const small = live.mutable_data_ptr<T>();
  parallel_tasks(threads, tasks, 0, [&](int64_t task, float*) {
    const kernels::Range part = kernels::share(filters, tasks, task);
    T* packed = small + part.first * places.size();
    if (to_whole) std::fill_n(large + part.first * length, part.count * length, T{0});
    for (T* filter = large + part.first * length; filter != large + part.end() * length; filter += length) {
      for (size_t i = 0; i < places.size() && to_whole; i++) filter[places[i]] = packed[i];
      for (size_t i = 0; i < places.size() && !to_whole; i++) packed[i] = filter[places[i]];
      packed += places.size();
    }
  });
}

Tensor Trimmed::live_part(const Tensor& weight) const {
  if (first.empty()) return weight;
  Tensor live = weight.is_contiguous() ? pooled(geometry.weight, weight.scalar_type())
                                       : pooled_channels_last(geometry.weight, weight.scalar_type());
  weight.scalar_type() == at::kFloat ? copy_taps<float>(weight, live, false)
                                     : copy_taps<at::BFloat16>(weight, live, false);
  return live;
}

void Trimmed::restore(const Tensor& gradient, const Tensor& whole) const {
  const Tensor live = whole.is_contiguous() ? as_contiguous(gradient) : as_channels_last(gradient);
  whole.scalar_type() == at::kFloat ? copy_taps<float>(whole, live, true) : copy_taps<at::BFloat16>(whole, live, true);
}

}  // namespace mkldnn_ext
