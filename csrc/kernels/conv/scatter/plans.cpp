#include "kernels/conv/planner/gemm_work.h"
#include "kernels/conv/scatter/plan.h"

namespace mkldnn_ext::kernels {

void search_scatter(Search& s) {
  const Problem& p = s.p;
  const Window& w = p.window;
  if (!p.backward() || p.groups > 1 || w.dilation[2] > 1 || w.kernel[2] == 1 || p.x_channels > s.m.panel()) return;
  const double kernel_rows = w.kernel[0] * w.kernel[1];
  if (kernel_rows * kernel_rows > 1e5 * w.stride[0] * w.stride[1]) return;  // which would be slow even to plan
  const Gather gather = gather_of_rows(w, p.x_size, p.y_size);
  const TapListSizes lists(gather, 2);
  const int64_t lanes = w.kernel[2] * p.x_channels, width = round_up(std::min(lanes, s.m.panel()), s.m.lanes);
  const double rows = 1.0 * p.batch * p.x_size[0] * p.x_size[1], vectors = s.m.vectors(lanes);
  const double weights = vectors * kernel_rows * p.y_channels, most_staged = s.cache / 2 / p.x_channels;
  BoxCandidates boxes(p.batch, gather.axes, Candidates::doubling(32, 1 << 16));
  for (const Format format : kUnscaledFormats) {
    const double words = words_for(format, p.y_channels);
    const auto estimate = [&](const Search::Point& at, Estimate& e) -> std::optional<Plan> {
      const Cut* const cut = boxes.at(at[0], most_staged);
      if (!cut) return {};
      const Plan plan{format, cut->box};
      const Extent& size = cut->box.size;
      const int64_t cuts = ceil_div(p.x_size[2], size[2]);
      const double columns = cuts * std::min<double>(p.y_size[2], (size[2] + w.kernel[2] - 1.0) / w.stride[2]);
      const double lists_in_box = std::min<double>(lists.lists, size[0] * size[1] * volume(gather.result_step));
      Work work(s);
      GemmWork{.words = p.batch * lists.taps * columns * words,
               .rows = rows * columns,
               .rows_per_call = std::max(rows * columns / cut->count / lists_in_box, 1.0),
               .panels = 1.0 * ceil_div(lanes, width),
               .vectors = vectors,
               .length = words,
               .panel_floats = lists.entries / lists.lists * words * width}
          .count_listed(format, s.m, work);
      work.table_rows += rows * columns + lists.kListRows * lists.lists * cut->count;
      work.scattered += rows * columns * vectors;
      work.staged += rows * s.m.vectors((p.x_size[2] + 2 * cuts * w.kernel[2]) * p.x_channels);
      work.staged_rows += rows * cuts;
      work.move_both_images();
      work.move(4 * weights * s.m.lanes, cut->count);
      work.use_scratch(ScatterScratch(plan, s.m, w.kernel, p.x_channels, p.y_channels).floats, cut->count);
      if (p.y.terms || p.bf16 != is_bf16(format)) e.write_out(s.y);
      // Few channels make the weights slow to transpose, and a single one needs no transposition.
      e.share_weights(p.y_channels,
                      weights * (p.x_channels == 1 ? 0.5 : std::max(1.0 * s.m.lanes / p.x_channels, 1.0)));
      e.main_region(cut->count, work);
      e.serial.listed_taps += lists.listed_taps();
      return plan;
    };
    // A box has to be much longer than the kernel, since it multiplies each pixel of y that reaches it.
    const double points = std::max(s.x.pixels / volume(gather.result_step) / (4 * s.m.threads), 8.0 * w.kernel[2]);
    if (s.allows(format)) s.explore({boxes.size()}, {boxes.below(std::min(most_staged / 2, points))}, estimate);
  }
}

}  // namespace mkldnn_ext::kernels
