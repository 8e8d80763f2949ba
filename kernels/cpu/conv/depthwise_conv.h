// Channel-last depthwise convolution. It does so little with each element that packing tiles would
// double its time, so it streams through the tensors row by row. It takes a job's passes.
#pragma once

#include "kernels/cpu/binder.h"
#include "kernels/cpu/conv/conv_job.h"

namespace opwire::cpu {

// Adds the steps that compute the job and returns true, or changes nothing and returns false.
bool AddDepthwiseConv(Binder& binder, const ConvJob& job);

}  // namespace opwire::cpu
