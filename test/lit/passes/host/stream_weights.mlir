// DEFINE: %{lower} = devir-opt %s --fuse --lower-to-host --overlap-copies --plan-memory
// RUN: %{lower} --stream-weights=budgets=cuda:0=3KiB | devir-opt | FileCheck %s
// RUN: not %{lower} --stream-weights=budgets=cuda:0=1KiB 2>&1 | FileCheck %s --check-prefix=SMALL
// RUN: not %{lower} --schedule-streams --stream-weights=budgets=cuda:0=3KiB 2>&1 | FileCheck %s --check-prefix=LATE

// SMALL: memory_budget for cuda:0 is too small: the smallest that works is 2304 bytes
// LATE: start from IR before --schedule-streams

!small = tensor<4xi32, #devir.device<"cuda:0">>
!large = tensor<256xi32, #devir.device<"cuda:0">>

// There is room for one constant, so the second follows the first into its slot.
// CHECK: devir.budgets = {"cuda:0" = [3072,
// CHECK: "devir_host.copy"{{.*}}memory_budget leaves no room on cuda:0 for a constant
// CHECK: "devir_host.launch"
// CHECK: "devir_host.copy"{{.*}}memory_budget leaves no room on cuda:0 for a constant
// CHECK: "devir_host.launch"
func.func @main(%i: !small) -> (!small, !small) {
  %a = "devir.constant"() {value = dense<1> : tensor<256xi32>} : () -> !large
  %b = "devir.constant"() {value = dense<2> : tensor<256xi32>} : () -> !large
  %0 = "devir.gather"(%a, %i) {dim = 0} : (!large, !small) -> !small
  %1 = "devir.gather"(%b, %i) {dim = 0} : (!large, !small) -> !small
  return %0, %1 : !small, !small
}
