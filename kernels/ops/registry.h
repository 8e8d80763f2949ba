// Every op. The definitions are immutable and live as long as the process.
#pragma once

#include <string_view>
#include <vector>

#include "kernels/ops/op.h"

namespace opwire {

const std::vector<OpDef>& AllOps();

// In any letter case. Refuses an unknown name, and suggests the nearest.
const OpDef& FindOp(std::string_view name);

// One function for each family's file. registry.cc lists them.
std::vector<OpDef> ActivationOps();
std::vector<OpDef> ArithmeticOps();
std::vector<OpDef> AttentionOps();
std::vector<OpDef> ConvolutionOps();
std::vector<OpDef> CreationOps();
std::vector<OpDef> ElementaryOps();
std::vector<OpDef> IndexingOps();
std::vector<OpDef> InterpolationOps();
std::vector<OpDef> LogicOps();
std::vector<OpDef> LossOps();
std::vector<OpDef> MovementOps();
std::vector<OpDef> NormalizationOps();
std::vector<OpDef> OptimizerOps();
std::vector<OpDef> PaddingOps();
std::vector<OpDef> PoolingOps();
std::vector<OpDef> ProductOps();
std::vector<OpDef> RandomOps();
std::vector<OpDef> ReductionOps();

}  // namespace opwire
