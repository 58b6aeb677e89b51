// A bad chunk does not stop the others, and keeps its true line numbers.
// RUN: not devir-opt %s --split-input-file --allow-unregistered-dialect 2> %t | FileCheck %s
// RUN: FileCheck %s --check-prefix=ERROR < %t
// RUN: not devir-opt %s --split-input-file 2>&1 | FileCheck %s --check-prefix=STRICT

// CHECK: "other.op"
// CHECK: {{^// -{5}$}}
// CHECK: {{^// -{5}$}}
// CHECK: @last
// STRICT: error: operation being parsed with an unregistered dialect{{.*}}; if a plugin declares the op
"other.op"() : () -> ()

// -----

// ERROR: split_input_file.mlir:16:1: error: 'func.return' op expects parent op
func.return

// -----

func.func private @last()
