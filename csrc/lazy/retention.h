// Keeps expressions from holding more memory than they save.
//
// An expression keeps the whole of each buffer that it reads. That may be far more than its own values would take: it
// may read a slice of a buffer, or several buffers, or give truth values. This costs nothing while other tensors need
// those buffers too, or if a kernel reads the expression soon, and neither is known when the expression is made. So it
// is looked at again later, and is written out if it alone keeps too much memory alive.
#pragma once

#include "lazy/expression.h"

namespace mkldnn_ext {

// Call this with each expression that a lazy tensor is given. Each thread keeps its own list of them. Only buffers make
// memory grow, so a new buffer is the occasion to examine the earlier expressions.
void note_retention(const Expression& expression);

// Examines all of this thread's expressions, however new, and writes out those that hold too much.
void release_retained();

}  // namespace mkldnn_ext
