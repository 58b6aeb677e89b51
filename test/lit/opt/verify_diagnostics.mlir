// RUN: devir-opt %s --split-input-file --verify-diagnostics

// expected-note@below {{see existing symbol}}
func.func private @twice()
func.func private @twice() // expected-error {{redefinition of symbol}}

// -----

func.return
// expected-error-re@above {{'func.{{[a-z]+}}' op expects parent}}

// -----

func.return
// expected-error @-1 {{expects parent}}

// -----

// expected-error@unknown {{expects parent}}
func.return loc(unknown)
