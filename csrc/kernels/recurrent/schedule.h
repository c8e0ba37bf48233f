// Shares a recurrent layer's time steps among threads. A step has one or two phases, and each phase needs all results
// of the one before. Directions and sequences are independent, so the schedule is the cheaper of these two:
//
//   chains                                             lockstep
//   in parallel: directions, parts of the batch        for each step and phase
//     for each step and phase                            in parallel: directions, blocks of results, parts of the batch
//       for each block of results
//
// In chains, threads never wait for each other. In lockstep, each reads only its share of the weights. A result's
// terms are added in the same order in both.
#pragma once

#include "kernels/recurrent/operands.h"

namespace mkldnn_ext::kernels::TIER {

struct RecurrentTask {
  int64_t direction, step;
  Range sequences;  // at most kSequencesAtOnce, of which some may have ended
  Range results;    // a block of at most kPanel
  float* scratch;   // [gate][sequence][kPanel]
  Lookahead& ahead;

  static constexpr int64_t kGateFloats = kSequencesAtOnce * kPanel;

  float* sums(int64_t gate) const { return scratch + gate * kGateFloats; }
  float* sum(int64_t gate, VectorIndex at) const {
    return sums(gate) + (at.row - sequences.first) * kPanel + (at.column - results.first);
  }
};

struct RecurrentPhase {
  int64_t results;
  std::function<void(const RecurrentTask&)> run;
};

// The sequences that take part in a step, and their rows in the layer's matrices.
struct ActiveSequences {
  Range sequences;
  int64_t first_row;  // of the whole time step

  Range rows() const { return {first_row + sequences.first, sequences.count}; }
  VectorIndex row_of(VectorIndex sequence) const { return sequence.in_row(first_row + sequence.row); }
};

class RecurrentSchedule {
 public:
  RecurrentSchedule(const RecurrentLayer& layer, bool backward) : layer_(layer), backward_(backward) {
    std::partial_sum(layer.batch_sizes.begin(), layer.batch_sizes.end(), first_rows_.begin() + 1);
  }

  // Steps are numbered in the order in which they run. One before the first or after the last has no sequences.
  ActiveSequences active(const RecurrentTask& task, int64_t step) const {
    if (step < 0 || step >= time_steps_) return {{0, 0}, 0};
    const int64_t time = (task.direction == 1) != backward_ ? time_steps_ - 1 - step : step;
    return {overlap(task.sequences, {0, layer_.batch_sizes[time]}), first_rows_[time]};
  }

  // The offsets of the rows of RecurrentTask::sums.
  const int64_t* sum_rows() const { return sum_rows_.data(); }

  void run(int64_t steps, std::span<const RecurrentPhase> phases) const {
    const int64_t blocks = ceil_div(layer_.units, kPanel);
    const int64_t threads = threads_for(steps * directions_ * step_cycles(1, blocks));
    const int64_t chain_parts = parts_for(threads, directions_);
    const double chain_cycles = ceil_div(directions_ * chain_parts, threads) * step_cycles(chain_parts, blocks);
    const int64_t lockstep_parts = parts_for(threads, directions_ * blocks);
    const int64_t blocks_per_thread = ceil_div(directions_ * blocks * lockstep_parts, threads);
    const double lockstep_cycles = step_cycles(lockstep_parts, blocks_per_thread) + kBarrierCycles * phases.size();
    if (chain_cycles <= lockstep_cycles) {
      run_chains(threads, cut_batch(chain_parts), steps, phases);
    } else {
      run_in_lockstep(threads, cut_batch(lockstep_parts), steps, phases);
    }
  }

 private:
  // Round figures for a core with two FMA pipes. A barrier includes fetching the state from the other cores.
  static constexpr double kBarrierCycles = 8000, kGateCyclesPerVector = 60;
  static constexpr double kPrivateCacheWordsPerCycle = 12, kSharedCacheWordsPerCycle = 5;
  static constexpr int64_t kScratchFloats = gate_count(Cell::lstm) * RecurrentTask::kGateFloats;

  // Estimates one thread's time for a step of so many blocks, on one of `parts` parts of the batch.
  double step_cycles(int64_t parts, int64_t blocks) const {
    const double sequences = std::ceil(1.0 * first_rows_.back() / time_steps_ / parts);
    const double units = std::min<int64_t>(layer_.units, kPanel) * blocks;
    const Format format = format_for(layer_.directions[0].recurrent_weight.dtype);
    const double words = units * gate_count(layer_.cell) * words_for(format, layer_.outputs);
    const double read_cycles =
        words / (words <= cache_floats() ? kPrivateCacheWordsPerCycle : kSharedCacheWordsPerCycle);
    return std::max(sequences * words / (2 * kLanes), read_cycles) + sequences * units / kLanes * kGateCyclesPerVector;
  }

  // How many parts the batch needs so that every thread has a task, if each part makes `tasks` tasks.
  int64_t parts_for(int64_t threads, int64_t tasks) const {
    return std::min(ceil_div(threads, tasks), layer_.batch_sizes[0]);
  }

  // Cuts the batch into parts that have about equally many rows. A part may be empty.
  std::vector<Range> cut_batch(int64_t part_count) const {
    std::vector<Range> parts;
    int64_t sequence = 0;
    int64_t length = time_steps_;  // of that sequence
    int64_t rows = 0;              // of all sequences before it
    for (int64_t part = 1; part <= part_count; part++) {
      const int64_t first = sequence;
      for (; rows < first_rows_.back() * part / part_count; sequence++) {
        while (layer_.batch_sizes[length - 1] <= sequence) length--;
        rows += length;
      }
      parts.push_back({first, sequence - first});
    }
    return parts;
  }

  static void run_block(const RecurrentPhase& phase, int64_t direction, int64_t step, Range part, int64_t block,
                        float* scratch) {
    thread_local Lookahead ahead;
    if (part.count == 0) return;
    for_blocks(part, even_size(part.count, kSequencesAtOnce), [&](Range sequences) {
      ahead.clear();
      phase.run({direction, step, sequences, piece(phase.results, kPanel, block), scratch, ahead});
    });
  }

  void run_chains(int64_t threads, const std::vector<Range>& parts, int64_t steps,
                  std::span<const RecurrentPhase> phases) const {
    const int64_t part_count = std::ssize(parts);
    parallel_tasks(threads, directions_ * part_count, kScratchFloats, [&](int64_t task, float* scratch) {
      for (int64_t step = 0; step < steps; step++) {
        for (const RecurrentPhase& phase : phases) {
          // Every other step goes through the weights backward, and so begins with those that are still in the cache.
          const int64_t blocks = ceil_div(phase.results, kPanel);
          for (int64_t i = 0; i < blocks; i++)
            run_block(phase, task / part_count, step, parts[task % part_count], step % 2 ? blocks - 1 - i : i, scratch);
        }
      }
    });
  }

  void run_in_lockstep(int64_t threads, const std::vector<Range>& parts, int64_t steps,
                       std::span<const RecurrentPhase> phases) const {
    const int64_t part_count = std::ssize(parts);
    for (int64_t step = 0; step < steps; step++) {
      for (const RecurrentPhase& phase : phases) {
        const int64_t blocks = ceil_div(phase.results, kPanel);
        parallel_tasks(threads, directions_ * blocks * part_count, kScratchFloats, [&](int64_t task, float* scratch) {
          run_block(phase, task / part_count / blocks, step, parts[task % part_count], task / part_count % blocks,
                    scratch);
        });
      }
    }
  }

  const RecurrentLayer& layer_;
  const bool backward_;
  const int64_t time_steps_ = std::ssize(layer_.batch_sizes), directions_ = std::ssize(layer_.directions);
  std::vector<int64_t> first_rows_ =
      std::vector<int64_t>(time_steps_ + 1);  // of each time step, and then the number of rows
  const std::vector<int64_t> sum_rows_ = multiples(kSequencesAtOnce, kPanel);
};

}  // namespace mkldnn_ext::kernels::TIER
