// The list of torch's operators that can work without closing a note. Whatever is not on it closes first.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

namespace mkldnn_ext {

struct Reading {
  enum Kind {
    closes,
    passes,     // reads no memory itself: a view, a factory, or a composite of other operators
    pointwise,  // works in any order
    copies,     // the same, and its result has the order that a memory format asks for
    reduces,    // works in any order, and its results are contiguous
    rows,       // wants contiguous operands, and its results are contiguous
    image,      // has a channels-last kernel, and gives contiguous results for contiguous operands
  };
  Kind kind = closes;
  int rank = 0;                   // of an image operator's tensors; 0 if they only have to agree
  bool first_sets_order = false;  // among a pointwise operator's operands, as the schema lists them
  int shape_only = -1;            // an argument whose values are not read
};

Reading reading_of(const c10::OperatorHandle& op);

}  // namespace mkldnn_ext
