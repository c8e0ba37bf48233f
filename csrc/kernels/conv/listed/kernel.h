// A weight gradient that skips the zeros of one operand, the "listed" one. Each value that is not zero multiplies the
// pixels of the "other" operand that it meets, at all taps:
//
//   for each box of the listed operand's pixels, and each phase of a stride
//     transpose the box, and list each channel's nonzeros
//     for each panel of the other's channels: stage it, so that it stays in the first cache
//       for each listed channel: sums[tap][panel] += value * other[pixel + tap][panel], over the channel's list
//
// One listed channel and one panel make a "cell". A plan computes all cells, and a weight gradient's guard only those
// that it has doubts about. A guard also chooses the boxes, so this kernel has its own loop over them.
#pragma once

#include "kernels/conv/listed/plan.h"
#include "kernels/conv/weight_blocks.h"
#include "kernels/gemm/gemm.h"
#include "kernels/gemm/packing.h"

namespace mkldnn_ext::kernels::TIER {

// The values of one channel in a box, and the pixels among them that count.
struct ValueList {
  const float* values;
  const std::uint8_t* pixels;
  int64_t count;
};

// Up to three runs of neighbouring vectors in the other's window, whose sums fill the registers.
struct WindowRuns {
  static constexpr int kMostRuns = 3, kMostVectors = 8, kMostSums = TIER_REGISTERS - 4;

  // `windows` has the offset of each pixel's window in `other`.
  void (*add)(const WindowRuns&, const ValueList&, const std::int32_t* windows, const float* other, float* sums);
  std::int32_t offsets[kMostRuns];                // in the window
  std::int32_t places[kMostRuns * kMostVectors];  // of each vector, in a cell's sums
};

template <int Runs, int Vectors>
void add_runs(const WindowRuns& runs, const ValueList& list, const std::int32_t* windows, const float* other,
              float* sums) {
  Vec sum[Runs][Vectors] = {};
  const float* firsts[Runs];
  UNROLL for (int r = 0; r < Runs; r++) firsts[r] = other + runs.offsets[r];
  const float* const values = list.values;
  for (const std::uint8_t pixel : std::span(list.pixels, list.count)) {
    const Vec factor = broadcast(values + pixel);
    UNROLL for (int r = 0; r < Runs; r++) {
      const float* run = firsts[r] + windows[pixel];
      asm("" : "+r"(run));  // a plain address keeps each load fused with its multiplication
      UNROLL for (int v = 0; v < Vectors; v++) sum[r][v] += factor * load(run + v * kLanes);
    }
  }
  UNROLL for (int r = 0; r < Runs; r++) {
    UNROLL for (int v = 0; v < Vectors; v++) add_to(sums + runs.places[r * Vectors + v], sum[r][v]);
  }
}

// For each byte: the positions of its bits that are set, a byte for each, and their number.
struct Ones {
  std::uint64_t positions, count;
};
constexpr auto kOnes = [] {
  std::array<Ones, 256> ones{};
  for (unsigned bits = 0; bits < 256; bits++) {
    for (std::uint64_t i = 0; i < 8; i++) {
      if (bits >> i & 1) ones[bits].positions |= i << 8 * ones[bits].count++;
    }
  }
  return ones;
}();

// Lists the positions of the values that are not zero, and returns their number. It writes up to 8 bytes beyond them.
ALWAYS_INLINE int64_t list_nonzeros(const float* values, int64_t count, std::uint8_t* list) {
  int64_t found = 0;
  for_vectors(count, [&](int64_t first, auto lanes) INLINE_LAMBDA {
    const unsigned bits = nonzero_lanes(load(values + first, lanes));
    UNROLL for (int i = 0; i < kLanes; i += 8) {
      const Ones& ones = kOnes[bits >> i & 0xff];
      const std::uint64_t positions = ones.positions + (first + i) * 0x0101010101010101;
      std::memcpy(list + found, &positions, sizeof positions);
      found += ones.count;
    }
  });
  return found;
}

class ListedGradient : public ListedShape {
 public:
  ListedGradient(const Convolution& conv, const Plan& plan) : ListedGradient(conv, plan, plan.variant == +kListsY) {}

  // A guard takes only the threads from its plan.
  ListedGradient(const Convolution& conv, const Plan& plan, bool lists_y)
      : ListedShape(kRegisters, conv.window, conv.x.batch, (lists_y ? conv.y : conv.x).size,
                    (lists_y ? conv.x : conv.y).channels / conv.groups, lists_y),
        conv_(conv),
        plan_(plan),
        lists_y_(lists_y) {
    for (const Tiling& tiling : tilings) phases_.push_back(phase_of(tiling));
  }

  // Says for each [listed channel][panel] whether it is wanted. Channels count over all groups.
  using Cells = std::vector<char>;
  Cells cells(bool wanted) const { return Cells(listed_.channels * panels, wanted); }

  // The number of a box near a pixel of y. With a dilation, the samples are those of its interleaved images.
  int64_t box_near(int64_t sample, const Extent& at) const {
    return phases_.empty() ? 0 : phases_[0].listed.index_of(sample, at);
  }

  // Writes all cells. Zero times infinity has to be NaN, so it gives way if an operand is not finite.
  Verdict run() const {
    const Blocks blocks = cut(cells(true), plan_.input_block * plan_.result_block, plan_.result_block);
    sum_blocks(plan_, blocks, multiples(boxes, 1), {.checks_other = true},
               std::bind_front(&ListedGradient::write, this));
    return stayed_finite_ ? Verdict::done : Verdict::not_finite;
  }

  // Whether all sums so far are finite. If not, they may be wrong: a listed value also multiplies the other's padding,
  // even if no window reads it.
  bool stayed_finite() const { return stayed_finite_; }

  // Writes some cells, and returns their number of elements. What the windows read of both operands has to be finite.
  int64_t repair(const Cells& wanted) const {
    std::atomic<int64_t> elements = 0;
    sum_cells(wanted, multiples(boxes, 1), false, [&](Range listed, Range others, const float* sums) {
      write(listed, others, sums);
      elements += listed.count * others.count * taps_;
    });
    return elements;
  }

  // Takes the sums, [listed channel][tap][width], of neighbouring cells. Both ranges count over all groups.
  using Consumer = std::function<void(Range listed, Range others, const float* sums)>;

  // Adds up the products of some of the boxes, or their magnitudes.
  void sum_cells(const Cells& wanted, std::span<const int64_t> chosen_boxes, bool magnitudes,
                 const Consumer& consume) const {
    constexpr int64_t kBlockPanels = 8;  // which makes listing a tenth of the work
    const Blocks blocks = cut(wanted, cache_floats() / 3 / cell_floats_, kBlockPanels);
    if (blocks.empty()) return;
    // Nonzeros come in clusters, so small blocks are cut into several tasks for each thread.
    const int64_t tasks = plan_.threads * (blocks[0].cells * cell_floats_ < cache_floats() / 32 ? 4 : 1);
    const Plan plan{.parts = ceil_div(tasks, blocks.size()), .threads = plan_.threads};
    sum_blocks(plan, blocks, chosen_boxes, {.magnitudes = magnitudes}, consume);
  }

 private:
  struct PhaseBoxes {
    Boxes listed, other;
    std::vector<std::int32_t> windows;  // of each pixel of a whole box
    std::vector<WindowRuns> runs;
  };

  // The cells of a block that have the same panel.
  struct Strip {
    int64_t panel, first_cell;
    std::vector<int64_t> channels;  // in the block
  };

  struct Block {
    Range channels;
    std::vector<Strip> strips = {};
    std::vector<char> is_listed = {};  // for each channel
    std::vector<Range> pieces = {};    // of the channels, that are staged at a time and hold all that are listed
    int64_t cells = 0;
  };
  using Blocks = std::vector<Block>;

  struct Options {
    bool magnitudes = false;
    bool checks_other = false;  // for values that are not finite, and that only zeros may meet
  };

  PhaseBoxes phase_of(const Tiling& tiling) const {
    const int64_t pitch = staged_pitch(std::min(per_group_, kStagedChannels), kLanes);
    PhaseBoxes phase{{listed_.batch, tiling.result_axes(), tiling.box, pitch},
                     {listed_.batch, tiling.input_axes(), tiling.box, width},
                     {},
                     {}};
    const Extent& size = tiling.box.size;
    phase.other.for_points({{0, tiling.box.samples}, {{{0, size[0]}, {0, size[1]}, {0, size[2]}}}},
                           [&](int64_t, const Point& point) { phase.windows.push_back(point.staged); });

    std::vector<Segment> vectors;  // the offset of each in the window, and in the sums
    for (const auto& [tap, offset] : tiling.staged_taps(conv_.window.kernel, phase.other.strides())) {
      for (int64_t j = 0; j < width; j += kLanes) vectors.push_back({offset + j, tap * width + j});
    }
    // All rows of the window have the same gaps, so all runs can have one length.
    int64_t length = 1;
    while (length < std::ssize(vectors) && vectors[length].a == vectors[0].a + length * kLanes) length++;
    int64_t run = WindowRuns::kMostVectors;
    while (length % run) run--;
    const int64_t count = vectors.size() / run;
    for_blocks({0, count}, even_size(count, std::min<int64_t>(WindowRuns::kMostRuns, WindowRuns::kMostSums / run)),
               [&](Range part) {
                 WindowRuns& runs = phase.runs.emplace_back();
                 for (int64_t r = 0; r < part.count; r++) runs.offsets[r] = vectors[(part.first + r) * run].a;
                 for (int64_t v = 0; v < part.count * run; v++) runs.places[v] = vectors[part.first * run + v].b;
                 with_constant<WindowRuns::kMostRuns>(part.count, [&](auto rows) {
                   constexpr int kRuns = rows();
                   with_constant<std::min(WindowRuns::kMostVectors, WindowRuns::kMostSums / kRuns)>(
                       run, [&](auto columns) { runs.add = add_runs<kRuns, columns()>; });
                 });
               });
    return phase;
  }

  // A block has whole vectors of channels, and ends once it has `most_cells`.
  Blocks cut(const Cells& wanted, int64_t most_cells, int64_t most_panels) const {
    Blocks blocks;
    const auto add_block = [&](Range channels, Range block_panels) {
      Block block{channels};
      block.is_listed.resize(channels.count);
      for (int64_t panel = block_panels.first; panel < block_panels.end(); panel++) {
        Strip strip{panel, block.cells, {}};
        for (int64_t c = 0; c < channels.count; c++) {
          if (!wanted[(channels.first + c) * panels + panel]) continue;
          strip.channels.push_back(c);
          block.is_listed[c] = true;
        }
        block.cells += std::ssize(strip.channels);
        if (!strip.channels.empty()) block.strips.push_back(std::move(strip));
      }
      for_blocks({0, channels.count}, kLanes, [&](Range part) {
        if (std::count(&block.is_listed[part.first], &block.is_listed[part.first] + part.count, 1) == 0) return;
        const bool joins = !block.pieces.empty() && block.pieces.back().end() == channels.first + part.first &&
                           block.pieces.back().count < kStagedChannels;
        if (!joins) block.pieces.push_back({channels.first + part.first, 0});
        block.pieces.back().count += part.count;
      });
      if (block.cells) blocks.push_back(std::move(block));
    };
    for_blocks({0, listed_.channels}, per_group_, [&](Range group) {
      for_blocks({0, panels}, even_size(panels, most_panels), [&](Range block_panels) {
        int64_t first = group.first, cells = 0;
        for (int64_t c = group.first; c < group.end(); c++) {
          cells += std::count(&wanted[c * panels + block_panels.first], &wanted[c * panels] + block_panels.end(), 1);
          const int64_t count = c + 1 - first;
          if (c + 1 < group.end() && (count % kLanes || (cells < most_cells && count < kMostChannels))) continue;
          add_block({first, count}, block_panels);
          first = c + 1;
          cells = 0;
        }
      });
    });
    return blocks;
  }

  Range others_of(const Block& block, const Strip& strip) const {
    const Range part = piece(others_, width, strip.panel);
    return {block.channels.first / per_group_ * others_ + part.first, part.count};
  }

  void sum_blocks(const Plan& plan, const Blocks& blocks, std::span<const int64_t> chosen_boxes, Options options,
                  const Consumer& consume) const {
    int64_t channels = 0, cells = 0, strips = 0;
    for (const Block& block : blocks) {
      channels = std::max(block.channels.count, channels);
      cells = std::max(block.cells, cells);
      strips = std::max(std::ssize(block.strips), strips);
    }
    const ListedScratch layout(*this, channels);
    reduce_weight_blocks(
        plan, {std::ssize(blocks), cells * cell_floats_, layout.floats, strips}, chosen_boxes.size(),
        [&](int64_t index, Range part, float* sums, float* scratch) {
          fill(sums, 0, blocks[index].cells * cell_floats_);
          fill(layout.other.in(scratch), 0, layout.other.floats);
          bool staged_whole_box = true;
          for (int64_t i = part.first; i < part.end(); i++) {
            for (const PhaseBoxes& phase : phases_) {
              const int64_t next = i + 1 < part.end() ? chosen_boxes[i + 1] : boxes;
              if (chosen_boxes[i] < phase.listed.count())
                add_box(blocks[index], phase, chosen_boxes[i], next, options, layout, scratch, sums, staged_whole_box);
            }
          }
          if (!all_finite(sums, blocks[index].cells * cell_floats_)) stayed_finite_ = false;
        },
        [&](int64_t index, int64_t piece, const float* sums) {
          const Block& block = blocks[index];
          if (piece >= std::ssize(block.strips)) return;
          const Strip& strip = block.strips[piece];
          for (int64_t first = 0, end = 1; first < std::ssize(strip.channels); end++) {
            if (end < std::ssize(strip.channels) && strip.channels[end] == strip.channels[end - 1] + 1) continue;
            consume({block.channels.first + strip.channels[first], end - first}, others_of(block, strip),
                    sums + (strip.first_cell + first) * cell_floats_);
            first = end;
          }
        });
  }

  // Makes the lists of a block's channels. A box that the grid's edge cuts short is filled up with zeros.
  [[gnu::noinline]] void list_box(const Block& block, const PhaseBoxes& phase, const Box& box, bool magnitudes,
                                  const ListedScratch& layout, float* scratch, Lookahead& ahead,
                                  ValueList* lists) const {
    float* const staged = layout.staged.in(scratch);
    const int64_t pixels = phase.listed.most_points(), pitch = phase.listed.strides()[2];
    if (box.points() < pixels) fill(staged, 0, pixels * pitch);
    for (const Range channels : block.pieces) {
      const int64_t first = channels.first - block.channels.first, end = first + channels.count;
      phase.listed.stage(listed_, box, channels, staged, 0, &ahead);
      transpose_matrix(pixels, end - first, staged, pitch, layout.values.in(scratch) + first * layout.row, layout.row);
      for (int64_t c = first; c < end; c++) {
        if (!block.is_listed[c]) continue;
        float* const values = layout.values.in(scratch) + c * layout.row;
        auto* const list = reinterpret_cast<std::uint8_t*>(layout.lists.in(scratch)) + c * layout.row;
        if (magnitudes) take_magnitudes(values, pixels);
        lists[c] = {values, list, list_nonzeros(values, pixels, list)};
      }
    }
  }

  [[gnu::noinline]] void add_box(const Block& block, const PhaseBoxes& phase, int64_t index, int64_t next,
                                 Options options, const ListedScratch& layout, float* scratch, float* sums,
                                 bool& staged_whole_box) const {
    const Box box = phase.listed[index];
    // The next box is fetched on the way. With few cells that has to be while this one is staged.
    thread_local Lookahead ahead;
    ahead.clear();
    for (const Range channels : block.pieces) phase.listed.look_ahead(listed_, next, channels, ahead);
    if (staged_whole_box) {
      const Range first = others_of(block, block.strips.front()), last = others_of(block, block.strips.back());
      phase.other.look_ahead(other_, next, {first.first, last.end() - first.first}, ahead);
    }
    ahead.pace(0.8 * ahead.lines() + kCellWork * block.cells);
    staged_whole_box = false;

    ValueList lists[kMostChannels];
    list_box(block, phase, box, options.magnitudes, layout, scratch, ahead, lists);
    float* const other = layout.other.in(scratch);
    const int lines = ahead.lines_during(kCellWork);
    for (const Strip& strip : block.strips) {
      int64_t terms = 0;
      for (const int64_t c : strip.channels) terms += lists[c].count;
      if (options.checks_other || terms * kPixelsPerWindow > box.points()) {
        phase.other.stage(other_, box, others_of(block, strip), other, 0, &ahead);
        staged_whole_box = true;
      } else {
        for (const int64_t c : strip.channels) stage_windows(phase, box, lists[c], others_of(block, strip), other);
      }
      if (options.checks_other && !all_finite(other, layout.other.floats)) stayed_finite_ = false;
      if (terms == 0) continue;
      if (options.magnitudes) take_magnitudes(other, layout.other.floats);
      float* cell = sums + strip.first_cell * cell_floats_;
      for (const int64_t c : strip.channels) {
        ahead.fetch(lines);
        for (const WindowRuns& runs : phase.runs) {
          if (lists[c].count) runs.add(runs, lists[c], phase.windows.data(), other, cell);
        }
        cell += cell_floats_;
      }
    }
  }

  // Stages only what a short list meets, in the places that it has in the whole box.
  void stage_windows(const PhaseBoxes& phase, const Box& box, const ValueList& list, Range channels,
                     float* other) const {
    const Extent& size = tilings[&phase - phases_.data()].box.size;
    for (const std::uint8_t pixel : std::span(list.pixels, list.count)) {
      Box window;
      int64_t rest = pixel;
      for (int d = 2; d >= 0; rest /= size[d--]) window.axis[d] = {box.axis[d].first + rest % size[d], 1};
      window.samples = {box.samples.first + rest, 1};
      phase.other.stage(other_, window, channels, other + phase.windows[pixel]);
    }
  }

  static void take_magnitudes(float* values, int64_t count) {
    for (int64_t i = 0; i < count; i += kLanes) store(values + i, abs(load(values + i)));
  }

  void write(Range listed, Range others, const float* sums) const {
    if (!lists_y_)
      return unpack_panel(sums, cell_floats_, width, taps_, others, {listed.first % per_group_, listed.count},
                          conv_.weight_gradient);
    for (int64_t k = listed.first; k < listed.end(); k++, sums += cell_floats_)
      unpack_panel(sums, 0, width, taps_, {others.first % others_, others.count}, {0, 1},
                   swapped(conv_.weight_gradient, k));
  }

  static constexpr int64_t kCellWork = 64;         // vectors that take about as long to stage as a cell takes in a box
  static constexpr int64_t kPixelsPerWindow = 16;  // of a box, that take as long to stage as a single window

  const Convolution& conv_;
  const Plan& plan_;
  const bool lists_y_;
  const Input &listed_ = lists_y_ ? conv_.y : conv_.x, &other_ = lists_y_ ? conv_.x : conv_.y;
  const int64_t per_group_ = listed_.channels / conv_.groups, others_ = other_.channels / conv_.groups;
  const int64_t taps_ = volume(conv_.window.kernel), cell_floats_ = taps_ * width;
  std::vector<PhaseBoxes> phases_;
  mutable std::atomic<bool> stayed_finite_ = true;
};

}  // namespace mkldnn_ext::kernels::TIER
