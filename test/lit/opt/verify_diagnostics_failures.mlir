// RUN: not devir-opt %s --split-input-file --verify-diagnostics 2>&1 | FileCheck %s
// RUN: not devir-opt %s --split-input-file --verify-diagnostics=only-expected 2>&1 | FileCheck %s --check-prefix=ONLY

// ONLY-NOT: unexpected error
// CHECK: :6:1: error: unexpected error: 'func.return' op expects parent
func.return

// -----

// CHECK: :12:4: error: expected error "never" was not produced
// ONLY: expected error "never" was not produced
// expected-error@+1 {{never}}
module {}

// -----

// CHECK: error: 'error' diagnostic emitted when expecting a 'warning'
// expected-warning@+1 {{expects parent}}
func.return

// -----

// CHECK: error: invalid regex
// expected-error-re@+1 {{a {{(}} b}}
module {}
