// Keeps expressions from holding more memory than they save.
//
// An expression keeps the whole of each buffer that it reads. That may be far more than its own values would take: it
// may read a slice of a buffer, or several buffers, or give truth values. This costs nothing while other tensors need
// those buffers too, or if a kernel reads the expression soon, and neither is known when the expression is made. So it
// is looked at again later, and is written out if it is all that keeps too much memory alive.
#pragma once

#include "lazy/expression.h"

namespace mkldnn_ext {

// Follows each expression that a lazy tensor is given, on the thread that gave it. Buffers are what makes memory grow,
// so a new one is the occasion to look at the earlier expressions.
void note_retention(const Expression& expression);

// Looks at all of this thread's expressions, however new.
void release_retained();

}  // namespace mkldnn_ext
