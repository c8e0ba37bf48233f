// Values that lie side by side along the channels, each in memory of its own. That is what `cat` leaves, so that a
// convolution can read its inputs where they are.
#pragma once

#include "lazy/recipe.h"

namespace mkldnn_ext {

class Parts {
 public:
  // The operands are readable, and differ in size only by their channels.
  explicit Parts(std::vector<Operand> operands);

  const std::vector<Operand>& operands() const { return operands_; }

  // The sizes and dtype of the whole, as a channels-last tensor on the meta device.
  const Tensor& shape() const { return shape_; }

  // Whether kernels can read the parts about as fast as the whole, now and later. `source` needs that.
  bool may_stay_apart() const;
  kernels::Source source() const;

  // The values in channels-last memory; float64 holds exactly what kernels read.
  Tensor joined(std::optional<at::ScalarType> dtype = std::nullopt) const;

 private:
  std::vector<Operand> operands_;
  std::vector<kernels::Source> sources_;
  Tensor shape_;
};

}  // namespace mkldnn_ext
