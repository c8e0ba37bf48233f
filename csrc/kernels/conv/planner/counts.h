// The kinds of work that a plan's estimate counts. Each has a price in cycles (torch_mkldnn_ext/_prices), and stored
// files name the kinds, so they keep their names. The unit is one vector, unless the comment names another.
#pragma once

#include <cstddef>

namespace mkldnn_ext::kernels {

// clang-format off
#define MKLDNN_EXT_KINDS_OF_WORK(X)                                                                                    \
  X(calls)               /* passes, each with its way through the dispatcher */                                        \
  X(regions)             /* parallel regions */                                                                        \
  X(tasks)               /* tasks of those regions */                                                                  \
  X(memory)              /* moved to or from main memory */                                                            \
  X(far)                 /* moved to or from the shared cache */                                                       \
  X(spilled)             /* of scratch that overflows a core's own cache */                                            \
  X(staged)              /* copied from an image to scratch */                                                         \
  X(staged_rows)         /* runs of pixels in such copies */                                                           \
  X(normalized)          /* staged, times the effort of their expression */                                            \
  X(written)             /* of results that go through the epilogue */                                                 \
  X(written_rows)        /* pixels of which a part of the channels is written or staged */                             \
  X(packed)              /* of weights that are transposed into panels, or back */                                     \
  X(copied)              /* that are copied without a transposition */                                                 \
  X(paired)              /* rounded to bf16 and interleaved */                                                         \
  X(quantized)           /* brought into a scaled format */                                                            \
  X(transposed)          /* transposed in scratch */                                                                   \
  X(reduced)             /* of partial weight gradients that are added up */                                           \
  X(measured)            /* whose magnitudes a guard adds up */                                                        \
  X(fma) X(dot_bf16)     /* the microkernel on listed rows: its multiplications in f32 and in bf16, */                 \
  X(broadcasts)          /* its words of a, */                                                                         \
  X(columns)             /* its loads of b from the first cache, */                                                    \
  X(far_columns)         /* and from the second, */                                                                    \
  X(sums)                /* its finished sums, */                                                                      \
  X(segments)            /* the segments that it starts, */                                                            \
  X(gemm_calls)          /* its tiles, */                                                                              \
  X(crowded)             /* and their terms whose words of a have left the first cache */                              \
  X(table_rows)          /* entries in the lists of its rows */                                                        \
  X(listed_taps)         /* entries in the lists of taps */                                                            \
  X(plane_fma)           /* the microkernel on Winograd's planes or in a scaled format: its multiplications in f32, */ \
  X(plane_dot)           /* in int16, */                                                                               \
  X(paired_fma)          /* and as paired products, counted as if they were plain, */                                  \
  X(plane_broadcasts) X(plane_columns) X(plane_sums) X(plane_calls) /* and the rest as on listed rows */               \
  X(tile_products)       /* AMX: products of two tiles, */                                                             \
  X(tile_calls)          /* and calls of its microkernel */                                                            \
  X(narrow_fma)          /* multiplications of groups that lie side by side in a vector */                             \
  X(scattered)           /* of results that are added to a row of sums */                                              \
  X(planar_fma)          /* planar: multiplications of the microkernel, */                                             \
  X(planar_loads)        /* unaligned loads from a plane, */                                                           \
  X(planar_calls)        /* tiles, */                                                                                  \
  X(planar_dots)         /* and multiplications of the weight gradient */                                              \
  X(sparse_fma)          /* multiplications of the kernels that skip zeros, */                                         \
  X(sparse_rows)         /* and the bit masks that they run through */                                                 \
  X(depthwise_fma)       /* depthwise: multiplications, */                                                             \
  X(slides)              /* runs of taps that slide over a group of pixels, */                                         \
  X(depthwise_rows)      /* and rows of a panel */                                                                     \
  X(transformed)         /* Winograd: values that are transformed along one axis, */                                   \
  X(transform_fma)       /* the same times that axis's points, */                                                      \
  X(transform_calls)     /* calls of a line's transform, */                                                            \
  X(filtered)            /* weights that are transformed along one axis, */                                            \
  X(tilings)             /* and the planes and branches that are set up */                                             \
  X(onednn_calls)        /* oneDNN: passes, */                                                                         \
  X(onednn_fma) X(onednn_gradient_fma) /* multiplications forward and backward, */                                     \
  X(onednn_memory)       /* and passes over its images */
// clang-format on

struct Counts {
#define MKLDNN_EXT_FIELD(kind) float kind = 0;
  MKLDNN_EXT_KINDS_OF_WORK(MKLDNN_EXT_FIELD)

  void add(const Counts& other, float times = 1) {
#define MKLDNN_EXT_ADD(kind) kind += other.kind * times;
    MKLDNN_EXT_KINDS_OF_WORK(MKLDNN_EXT_ADD)
  }

  double cycles_at(const Counts& prices) const {
    float partial[4] = {};  // which the compiler adds up as one vector
    int i = 0;
#define MKLDNN_EXT_PRODUCT(kind) partial[i++ % 4] += kind * prices.kind;
    MKLDNN_EXT_KINDS_OF_WORK(MKLDNN_EXT_PRODUCT)
    return 1.0 * partial[0] + partial[1] + partial[2] + partial[3];
  }
};
using Prices = Counts;

struct KindOfWork {
  const char* name;
  float Counts::* count;
};
#define MKLDNN_EXT_KIND(kind) {#kind, &Counts::kind},
inline constexpr KindOfWork kKindsOfWork[]{MKLDNN_EXT_KINDS_OF_WORK(MKLDNN_EXT_KIND)};

}  // namespace mkldnn_ext::kernels
