#include "kernels/gpu/cublas_gemm.h"

#include <algorithm>
#include <array>
#include <memory>
#include <utility>

#include "kernels/gpu/cuda_stream.h"

namespace opwire::gpu {
namespace {

cublasOperation_t GetOperation(const GemmCall::Operand& operand) {
  return operand.transposed ? CUBLAS_OP_T : CUBLAS_OP_N;
}

cudaDataType GetDataType(DType dtype) {
  constexpr cudaDataType kTypes[] = {CUDA_R_64F, CUDA_R_32F, CUDA_R_16F, CUDA_R_16BF};
  return kTypes[std::to_underlying(dtype)];
}

cublasComputeType_t GetComputeType(const GemmCall& call) {
  if (call.dtype == DType::kF64) return CUBLAS_COMPUTE_64F;
  const bool uses_tf32 = call.allow_tf32 && call.dtype == DType::kF32;
  return uses_tf32 ? CUBLAS_COMPUTE_32F_FAST_TF32 : CUBLAS_COMPUTE_32F;
}

// 0 or 1, in the type in which cuBLAS computes.
const void* GetFactor(const GemmCall& call, int value) {
  static constexpr float kSingle[] = {0, 1};
  static constexpr double kDouble[] = {0, 1};
  return call.dtype == DType::kF64 ? static_cast<const void*>(kDouble + value) : kSingle + value;
}

// The maximum is what cuBLAS recommends from Hopper on. A small product has no use for that much.
size_t GetScratchBytes(const GemmCall& call) {
  constexpr int64_t kMinBytes = int64_t{128} << 10;
  constexpr int64_t kMaxBytes = int64_t{32} << 20;
  return AlignUp(std::clamp(8 * call.batch * (call.m * call.n + (call.m + call.n) * call.k),
                            kMinBytes, kMaxBytes));
}

using OwnedLayout = Owned<cublasLtMatrixLayout_t, cublasLtMatrixLayoutDestroy>;
using OwnedOperation = Owned<cublasLtMatmulDesc_t, cublasLtMatmulDescDestroy>;

OwnedLayout MakeLayout(const GemmCall& call, const GemmCall::Operand& operand, int64_t rows,
                       int64_t columns) {
  if (operand.transposed) std::swap(rows, columns);
  auto layout = Make<OwnedLayout>("cublasLtMatrixLayoutCreate", cublasLtMatrixLayoutCreate,
                                  GetDataType(call.dtype), rows, columns, operand.leading);
  const auto set = [&](cublasLtMatrixLayoutAttribute_t attribute, auto value) {
    Check(cublasLtMatrixLayoutSetAttribute(layout.get(), attribute, &value, sizeof value),
          "cublasLtMatrixLayoutSetAttribute");
  };
  set(CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT, static_cast<int32_t>(call.batch));
  set(CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET, operand.batch_stride);
  return layout;
}

// It holds the bias's address, so each run makes its own.
OwnedOperation MakeOperation(const GemmCall& call, const void* bias) {
  auto operation = Make<OwnedOperation>("cublasLtMatmulDescCreate", cublasLtMatmulDescCreate,
                                        GetComputeType(call), GetDataType(WorkingType(call.dtype)));
  const auto set = [&](cublasLtMatmulDescAttributes_t attribute, auto value) {
    Check(cublasLtMatmulDescSetAttribute(operation.get(), attribute,
                                         static_cast<const void*>(&value), sizeof value),
          "cublasLtMatmulDescSetAttribute");
  };
  set(CUBLASLT_MATMUL_DESC_TRANSA, GetOperation(call.a));
  set(CUBLASLT_MATMUL_DESC_TRANSB, GetOperation(call.b));
  constexpr cublasLtEpilogue_t kEpilogues[2][2] = {
      {CUBLASLT_EPILOGUE_DEFAULT, CUBLASLT_EPILOGUE_RELU},
      {CUBLASLT_EPILOGUE_BIAS, CUBLASLT_EPILOGUE_RELU_BIAS}};
  set(CUBLASLT_MATMUL_DESC_EPILOGUE, kEpilogues[call.has_bias][call.has_relu]);
  if (call.has_bias) set(CUBLASLT_MATMUL_DESC_BIAS_POINTER, bias);
  return operation;
}

}  // namespace

Kernel PlanCublasGemm(const GemmCall& call) {
  const size_t scratch_bytes = GetScratchBytes(call);
  return {.name = "cublas:gemm",
          .scratch_bytes = scratch_bytes,
          .run = [call, scratch_bytes](const KernelArgs& args) {
            const cudaDataType type = GetDataType(call.dtype);
            cublasHandle_t handle = static_cast<CudaStream&>(args.stream).SelectCublas();
            Check(cublasSetWorkspace(handle, args.scratch, scratch_bytes), "cublasSetWorkspace");
            Check(cublasGemmStridedBatchedEx_64(
                      handle, GetOperation(call.a), GetOperation(call.b), call.m, call.n, call.k,
                      GetFactor(call, 1), args.inputs[1], type, call.a.leading, call.a.batch_stride,
                      args.inputs[0], type, call.b.leading, call.b.batch_stride, GetFactor(call, 0),
                      args.outputs[0], type, call.m, call.m * call.n, call.batch,
                      GetComputeType(call), CUBLAS_GEMM_DEFAULT),
                  "cublasGemmStridedBatchedEx_64");
          }};
}

absl::StatusOr<Kernel> PlanCublasLtGemm(const GemmCall& call, cublasLtHandle_t handle) {
  if (std::max({call.batch, call.m, call.n, call.k}) > INT32_MAX) {
    return absl::UnimplementedError("cuBLASLt takes sizes below 2^31");
  }
  const auto layouts = std::make_shared<std::array<OwnedLayout, 3>>(
      std::array{MakeLayout(call, call.a, call.m, call.k), MakeLayout(call, call.b, call.k, call.n),
                 MakeLayout(call, {false, call.m, call.m * call.n}, call.m, call.n)});
  const auto preference = Make<Owned<cublasLtMatmulPreference_t, cublasLtMatmulPreferenceDestroy>>(
      "cublasLtMatmulPreferenceCreate", cublasLtMatmulPreferenceCreate);
  const auto set = [&](cublasLtMatmulPreferenceAttributes_t attribute, auto value) {
    Check(cublasLtMatmulPreferenceSetAttribute(preference.get(), attribute, &value, sizeof value),
          "cublasLtMatmulPreferenceSetAttribute");
  };
  set(CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, uint64_t{GetScratchBytes(call)});
  // The other schemes round the parts of a split sum to the output's type.
  set(CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK, uint32_t{CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE});

  // The heuristic looks only at the alignment of the bias's address.
  alignas(kMemoryAlignment) static constexpr std::byte kAligned{};
  const auto& [a, b, c] = *layouts;
  cublasLtMatmulHeuristicResult_t choice{};
  int choice_count = 0;
  const cublasStatus_t status =
      cublasLtMatmulAlgoGetHeuristic(handle, MakeOperation(call, &kAligned).get(), a.get(), b.get(),
                                     c.get(), c.get(), preference.get(), 1, &choice, &choice_count);
  if (status != CUBLAS_STATUS_NOT_SUPPORTED) Check(status, "cublasLtMatmulAlgoGetHeuristic");
  if (choice_count == 0)
    return absl::UnimplementedError("cuBLASLt has no algorithm for the product");

  return Kernel{
      .name =
          absl::StrCat("cublaslt:gemm", call.has_bias ? "_bias" : "", call.has_relu ? "_relu" : ""),
      .scratch_bytes = choice.workspaceSize,
      .run = [call, handle, layouts, choice](const KernelArgs& args) {
        cudaStream_t stream = static_cast<CudaStream&>(args.stream).Select();
        const auto& [a, b, c] = *layouts;
        Check(cublasLtMatmul(handle, MakeOperation(call, args.inputs.back()).get(),
                             GetFactor(call, 1), args.inputs[1], a.get(), args.inputs[0], b.get(),
                             GetFactor(call, 0), args.outputs[0], c.get(), args.outputs[0], c.get(),
                             &choice.algo, args.scratch, choice.workspaceSize, stream),
              "cublasLtMatmul");
      }};
}

}  // namespace opwire::gpu
