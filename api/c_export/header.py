"""Writes the header through which C calls one program."""

from __future__ import annotations

import re
import string

from devir.c_export.tables import Tables
from devir.runtime.cpu.features import DOT_PRODUCTS
from devir.runtime.dtypes import DType
from devir.runtime.errors import ArgumentError
from devir.runtime.plan import Argument, CpuCode, Plan, Result, default_entry

# An instruction set that each level of x86-64 adds.
_X86_LEVELS = {"sse4.2": 2, "avx2": 3, "avx512f": 4}

_TEMPLATE = string.Template("""\
/* Written by devir export-c for $triple. Link with $name.o, libm and pthreads. */
#ifndef DEVIR_PROGRAM_${name}_H
#define DEVIR_PROGRAM_${name}_H

#include "devir/runner.h"

#ifdef __cplusplus
extern "C" {
#endif

extern const DevirProgram ${name}_program;

typedef struct ${name}_model ${name}_model;

/* Checks and maps $name.weights, which is at `path`. A call will use up to `threads` threads. */
static inline AOTITorchError ${name}_open(
    const char *path, int threads, ${name}_model **model, DevirError *error) {
  DevirModel *opened = NULL;
  AOTITorchError status = AOTI_TORCH_SUCCESS;$requirements
  if (!status)
    status = devir_open(&${name}_program, $x86_level, path, threads, model ? &opened : NULL, error);
  if (!status) status = devir_open_state(&opened, $state_bytes, $opening, error);
  if (model) *model = (${name}_model *)opened;
  return status;
}

/* Gives the state, if there is any, the values that it had when it was compiled. */
static inline void ${name}_reset(${name}_model *model) { devir_reset((DevirModel *)model, $resetting); }
$functions
/* Results outlive the model. */
static inline void ${name}_close(${name}_model *model) { devir_close((DevirModel *)model); }

#ifdef __cplusplus
}
#endif

#endif
""")


_FUNCTION = string.Template("""
/* Any threads may call this at once. Results are written only on success; give each tensor among them to
 * devir_release.
 *$described
 */
static inline AOTITorchError $function(
    ${name}_model *model,$parameters
    DevirError *error) {
  if (!model$nulls)
    return devir_fail(error, DEVIR_ERROR_INVALID_ARGUMENT, "the model or the address of a result is NULL");
  DevirValue arguments[$argument_count];
  DevirOutput outputs[$result_count];
  memset(arguments, 0, sizeof arguments);
  memset(outputs, 0, sizeof outputs);$packing
  AOTITorchError status = devir_call_at((DevirModel *)model, $start, arguments, outputs, error);
  if (status) return status;$unpacking
  return AOTI_TORCH_SUCCESS;
}
""")


def identifier(text: str) -> str:
    """The letters and digits of `text`, so that a user's name can never be read as code."""
    return "_".join(re.findall("[A-Za-z0-9]+", text))


def header(name: str, tables: Tables, code: CpuCode) -> str:
    """NAME_run calls the default entry. If there are several, NAME_run_ENTRY calls each."""
    plans = {plan.name: plan for plan in tables.plans}
    called = {f"{name}_run": plans[default]} if (default := default_entry(plans)) else {}
    for entry in plans if len(plans) > 1 else ():
        function = f"{name}_run_{identifier(entry)}"
        if (other := called.setdefault(function, plans[entry]).name) != entry:
            raise ArgumentError(
                f"the entries {other!r} and {entry!r} would both be {function} in C; rename one"
            )
    return _TEMPLATE.substitute(
        name=name,
        x86_level=max((_X86_LEVELS.get(feature, 0) for feature in code.features), default=0),
        requirements="".join(
            f'\n  if (!status) status = devir_require("{feature}", error);'
            for feature in code.features
            if feature in DOT_PRODUCTS
        ),
        triple=identifier(code.triple.partition("-")[0]),
        state_bytes=tables.state_bytes,
        opening=tables.opening,
        resetting=tables.resetting,
        functions="".join(_function(name, function, plan, tables) for function, plan in called.items()),
    )


def _function(name: str, function: str, plan: Plan, tables: Tables) -> str:
    # The prefix keeps a name from being a keyword or a macro.
    inputs = [f"in_{identifier(argument.name)}" for argument in plan.arguments]
    if len(set(inputs)) < len(inputs):
        inputs = [f"in{position}_{identifier(each.name)}" for position, each in enumerate(plan.arguments)]
    outputs = [f"out_{position}" for position in range(len(plan.results))]
    described, parameters, packing, unpacking = [], [], [], []
    for position, (variable, argument) in enumerate(zip(inputs, plan.arguments, strict=True)):
        c_type, member = ("const DevirTensor *", "tensor") if argument.device else _scalar(argument.dtype)
        parameters.append(f"    {c_type}{variable},")
        packing.append(f"  arguments[{position}].{member} = {variable};")
        described.append(f" *   {variable}: {_describe(argument)}")
    for position, (variable, result) in enumerate(zip(outputs, plan.results, strict=True)):
        c_type, member = ("DevirTensor ", "tensor") if result.device else _scalar(result.dtype)
        parameters.append(f"    {c_type}*{variable},")
        unpacking.append(f"  *{variable} = outputs[{position}].{'' if result.device else 'scalar.'}{member};")
        described.append(f" *   {variable}: {_describe(result)}")
    blocks = {
        "described": described,
        "parameters": parameters,
        "packing": packing,
        "unpacking": unpacking,
    }
    return _FUNCTION.substitute(
        {key: "".join(f"\n{line}" for line in lines) for key, lines in blocks.items()},
        name=name,
        function=function,
        start=tables.starts[plan.name],
        nulls="".join(f" || !{variable}" for variable in outputs),
        argument_count=max(len(inputs), 1),
        result_count=max(1, *(len(each.results) for each in tables.plans)),
    )


def _scalar(dtype: DType) -> tuple[str, str]:
    """Its C type, and its member of DevirValue."""
    return ("double ", "real") if dtype.is_float else ("int64_t " if dtype.is_integer else "bool ", "integer")


def _describe(entry: Argument | Result) -> str:
    if entry.device is None:
        return f"a scalar of {entry.dtype}"
    if isinstance(entry, Result):
        return f"a dense tensor of {entry.dtype} with rank {len(entry.shape)}"
    shape = ", ".join(map(str, entry.shape)).replace("None", "?")
    return (
        f"a tensor of {entry.dtype} with shape [{shape}]"
        + ", dense, which the call writes to" * entry.written
    )
