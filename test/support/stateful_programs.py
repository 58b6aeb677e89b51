"""Seeded random modules that keep state and write through views, and their comparison with eager PyTorch.

`python -m support.stateful_programs FIRST END [devir.compile | torch.compile]` tries a range of seeds.
"""

import gc
import random
import sys
import types
from dataclasses import dataclass
from unittest import mock

import torch
import torch.nn.functional as F
from torch._dynamo.exc import TorchRuntimeError
from torch.export import Dim

import devir
from devir.frontend.dynamo import fallback

# How a module holds a tensor `v` under the name `k`, and how it is then spelled.
HOLDERS = [
    ("self.register_buffer('{k}', {v})", "self.{k}"),
    ("self.register_buffer('{k}', {v}, persistent=False)", "self.{k}"),
    ("self.{k} = {v}", "self.{k}"),
    ("self.{k} = torch.nn.Parameter({v}, False)", "self.{k}.data"),
    ("self.{k} = [{v}]", "self.{k}[0]"),
    ("self.{k} = types.SimpleNamespace(d=dict(t={v}))", "self.{k}.d['t']"),
]
# These are written in the tensors x and y, x's dimensions d and e, a count k, a number s and a state h.
VIEWS = """
    {x}.transpose({d}, {e}); {x}.select({d}, {k} - 2); {x}[..., {k} - 1::2]; {x}[..., 1:, :]; {x}[..., :-1, :]
    {x}[..., :{k}, :]; {x}.narrow({d}, 1, {k}); {x}.unsqueeze({d}); {x}.flatten({d}); {x}.contiguous()
    {x}.expand(2, *{x}.shape)[1]; {x}.expand(2, *{x}.shape); {x}.unfold({d}, 2, {k} + 1); {x}.detach()
    {x}.data; {x}.unfold({d}, 2, 1).select({d}, 0); {x}.diagonal(0, {d}, {e}); {x}.chunk(2, -1)[1]
    {x}.to({y}.dtype); F.dropout({x}, 0.5, False); {x}.type_as({y}); {x}.unflatten(-1, (2, -1))
    {x}.unbind(-1)[{k} - 1]; {x}.view(torch.int32).view(torch.float32); torch.broadcast_tensors({x}, {y})[0]
    {x} + {y}; {x} * {s}; {x}.clone(); {x}.amax({d}); {x}.flip({d}); {x}.double(); {x}.movedim({d}, {e})
    {x}.mT; {x}.view_as({x}); {x}.reshape(-1, 2); {x}.reshape({x}.shape); {x}.squeeze({d})
    {x}.split(2, {d})[0]; {x}.tensor_split(2, {d})[1]; {x}.ravel(); {x}[None]; {x}[...]; {x}[:, ::{k}]
    {x}.real; {x}.conj(); {x}.resolve_neg(); +{x}; {x}.float(); {x}.cpu(); torch.as_tensor({x})
    torch.atleast_3d({x}); {x}.as_strided((2, 2), (1, 2)); {x}.clone().as_strided((2, 2), (4, 1), 1)
    {x}.expand_as({x}); {x}.broadcast_to({x}.shape); torch.einsum('...ij->...ji', {x})
    {x}.sum_to_size({x}.shape); F.relu({x}, inplace=True); F.hardtanh({x}, -2, 3, inplace=True)
    F.pad({x}, (0, 0)); F.pad({x}, (-1, 0)); {x}.repeat(1, 1, 1); torch.cat([{x}]); {x}.roll(0, {d})
    {x}[torch.tensor(1)]; {x}[[0, 1]]; {x}[True]; {x}.to(torch.float32, copy=True)
    {x}.to(memory_format=torch.contiguous_format); {x}.t(); {x}.swapaxes({d}, {e}); {x}.hsplit(2)[0]
    {x}.add_(1); {x}.narrow({d}, -2, 2); torch.nn.Identity()({x}); {x}.clone().transpose_({d}, {e})
    {x}.clone().unsqueeze_({d}); {x}.mT * {s}; {x}.mT.clone(); torch.empty_like({x}).copy_({x}); {x}.long()
    {x}.flatten(0, 0); {x}.diagonal({k} - 2, {d}, {e})
"""
WRITES = """
    {x}.add_({s}); {x}.neg_(); {x}.relu_(); {x}.zero_(); {x}.fill_({y}.max()); {x}.sub_({y}.clone()); {x} *= 2
    {x}.copy_({y}.clone()); {x}[..., -1] = {s}; {x}[..., ::2] += 1; {x}[{x} > {k}] = {s}; {x}.clamp_(max={k})
    {x}.index_add_({d}, torch.tensor([1, 0]), {x}.narrow({d}, 0, 2).clone()); {x}[torch.tensor([1])] = {s}
    torch.add({y}.clone().expand_as({x}), {s}, out={x}); {x}.add_({y}.double() * 2)
    torch._foreach_add_([{x}, {y}], {s}); {x}.masked_fill_({x} < 0, {s}); {x}[1] = {x}[0].clone(); {x}.tril_()
    {x}.triu_({k}); {x}.cumsum_({d}); {x}.abs_(); {x}.sign_(); {x}.fill_diagonal_({s})
    {x}.index_fill_({d}, torch.tensor([0]), {s}); {x}.gt_({k}); {x}.addcmul_({y}.clone(), {y}.sign())
    {x}.index_copy_({d}, torch.tensor([1, 0]), {x}.narrow({d}, 0, 2).clone())
    {x}.scatter_({d}, ({x} > 0).long(), {s}); {x}.scatter_add_({d}, ({x} > 0).long(), {x}.clone())
    {x}.index_put_((torch.tensor([0, 0, 1]),), torch.tensor(2.0), accumulate=True)
    {x}.masked_scatter_({x} > 0, {x}.flip({d}).contiguous())
    {x}.put_(torch.tensor([0, 3]), torch.tensor([7.0, 8.0])); torch._foreach_mul_([{x}, {y}], {s})
    torch._foreach_zero_([{x}]); torch._foreach_copy_([{x}], [{y}.clone()]); torch._foreach_neg_([{x}, {y}])
    torch.neg({x}.clone(), out={x}); torch.where({x} > 0, {x} * 2, {x} - 1, out={x})
    torch.cumsum({x}.clone(), {d}, out={x}); torch.cat([{x}[1:] + 0, {x}[:1] + 0], out={x})
    torch.nn.init.constant_({x}, {s}); torch.nn.init.eye_({x}); {x}[:, [0, 1]] = {s}; {x}[[1, 0]] += 1
    {x}[{x} < 0] *= 2; {x}[...] = {y}.min(); {x}[0], {x}[1] = {x}[1].clone(), {x}[0].clone(); {x} -= {y}.max()
    {x} %= 3; {x} //= 2; {x}.data.add_({s}); {x}.detach().mul_({s}); {x}[:-1] = {x}[1:].clone()
    {x}[0] += {x}[1]; {x}.copy_({x}); {x}.add_({x})
"""
ASSIGNMENTS = """
    {h} = {h} + {x}; {h} = {h}.flip(0) - {x}.max(); {h} = {x}; {h} = {x} * 1; {h}.data = {h} * 2 - {x}.min()
    {h} = torch.cat([{h}[1:], {h}[:1] + 1]); {h} += {x}.max(); {h}, {g} = {g} + 1, {h} * 1; {h} = {x}.detach()
    {h} = {x}.clone(); {h} = {h}.roll(1, 0); {h} *= 2; {h}, {g} = {g}, {h}; {h} = {g}
    {h} = {h}.mT.contiguous().mT; {h} = {h}.add_(1); {h} = {h}[:]; {h} = torch.zeros_like({h})
    {h} = torch.where({h} > 0, {h}, {g})
"""
PYTHON = [
    "self.calls += 1",
    "self.log.append({x})",
    "self.last = {x}",
    "self.calls += 1; {x}.add_(self.calls)",
    "torch._dynamo.graph_break()",
]
LAYOUTS = [
    lambda x: x,
    lambda x: x.mT.contiguous().mT,
    lambda x: x.repeat_interleave(2, -1)[..., ::2],
    lambda x: F.pad(x, (2, 2))[..., 2:-2],
]


@dataclass
class StatefulProgram:
    source: str
    lengths: list  # of the first argument, in each call
    layouts: list  # of the arguments, in each call
    has_autocast: bool  # under `torch.compile`, where it sends the graphs through AOTAutograd

    def model(self):
        scope = {"torch": torch, "F": F, "types": types, "ramp": _ramp}
        exec(self.source, scope)
        return scope["Model"]()

    def arguments(self, call):
        return tuple(map(self.layouts[call], (_ramp(call, 2, self.lengths[call], 4), _ramp(call + 3, 3, 4))))

    @property
    def dynamic_shapes(self):
        return ({1: Dim.AUTO}, None) if len(set(self.lengths)) > 1 else None

    def outcomes(self, function):
        """Each call's results and arguments."""
        found = []
        for call in range(len(self.lengths)):
            arguments = self.arguments(call)
            with torch.no_grad():
                found.append([each.clone() for each in (*function(*arguments), *arguments)])
        return found


def _ramp(start, *shape):
    """Small whole numbers, on which the steps are exact."""
    return ((torch.arange(torch.Size(shape).numel()) * 7 + start) % 11 - 5.0).reshape(shape)


def _steps(text):
    return [step.strip() for line in text.strip().splitlines() for step in line.split(";")]


def stateful_program(seed):
    rng = random.Random(seed)
    lengths = rng.choice([[3, 3, 3], [5, 5, 5], [5, 7, 4], [6, 4, 9]])
    layouts, has_autocast = rng.choices(LAYOUTS, [15, 1, 1, 1], k=3), rng.random() < 0.25
    setup, states = ["super().__init__()", "self.calls, self.log = 0, []"], []
    for at, key in enumerate("abc"[: rng.randint(1, 3)]):
        making, spelling = rng.choice(HOLDERS)
        setup.append(making.format(k=key, v=states[0] if at and rng.random() < 0.1 else f"ramp({at}, 3, 4)"))
        states.append(spelling.format(k=key))

    def program(lines, results):
        body = [*lines, f"return [each * 1 for each in ({', '.join(results)},)]"]
        methods = {"__init__(self)": setup, "forward(self, x, y)": body}
        text = "".join(
            f"    def {head}:\n" + "".join(f"        {line}\n" for line in lines)
            for head, lines in methods.items()
        )
        return StatefulProgram(f"class Model(torch.nn.Module):\n{text}", lengths, layouts, has_autocast)

    names, lines = ["x", "y", *states], []
    for _ in range(rng.randint(6, 16)):
        kind = rng.choices([VIEWS, WRITES, ASSIGNMENTS, None], [10, 8, 3, 1])[0]
        step = rng.choice(_steps(kind) if kind else PYTHON).format(
            x=rng.choice(rng.choice([names, names[-2:]])),
            y=rng.choice(names),
            d=rng.randint(-2, 1),
            e=rng.randint(-2, 1),
            k=rng.randint(1, 3),
            s=rng.choice([1, -2, 3.0]),
            h=rng.choice(states),
            g=rng.choice(states),
        )
        made = [f"v{len(lines)}"] if kind is VIEWS else []
        line = " = ".join([*made, step])
        if _runs_in_eager(program([*lines, line], states + made), len(states)):
            lines.append(line)
            names += made
    return program(lines, [*states, *rng.choices(names, k=2)])


def _runs_in_eager(program, states):
    """And leaves the state's shapes as they were."""
    try:
        outcomes = program.outcomes(program.model())
    except (RuntimeError, IndexError, TypeError, ValueError):
        return False
    kept = (each for outcome in outcomes for each in outcome[:states])
    return all(each.shape == (3, 4) and each.dtype is torch.float32 for each in kept)


def check_compile(program):
    """Gives devir's refusal, if there is one."""
    model = program.model()
    try:
        compiled = devir.compile(
            model, program.arguments(0), dynamic_shapes=program.dynamic_shapes, threads=1
        )
        found = program.outcomes(compiled)
    except devir.Error as error:
        found = error
    expected = program.outcomes(program.model())
    _assert_same(program.outcomes(model), expected)  # Compiling has left no mark.
    if isinstance(found, devir.Error):
        return f"refused: {found}"
    _assert_same(found, expected)
    return None


def check_torch_compile(program):
    """Gives the reason if some of it ran in PyTorch, or if PyTorch cannot trace it."""
    torch.compiler.reset()
    compiled = torch.compile(program.model(), backend="devir", dynamic=program.dynamic_shapes is not None)
    with (
        mock.patch.object(fallback, "_warned", set()),
        mock.patch.object(fallback, "warnings") as warnings,
        torch.autocast("cpu", enabled=program.has_autocast),
    ):
        try:
            found = program.outcomes(compiled)
        except TorchRuntimeError as error:  # Dynamo raises it before any back end sees the graph.
            return f"refused by PyTorch: {error}"
        _assert_same(found, program.outcomes(program.model()))
    return f"same, but {warnings.warn.call_args.args[0]}" if warnings.warn.called else None


CHECKS = {"devir.compile": check_compile, "torch.compile": check_torch_compile}


def _assert_same(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=0, equal_nan=True)


def main(first, end, checks):
    failures = 0
    for seed in range(first, end):
        program = stateful_program(seed)
        for check in checks:
            try:
                verdict = (check(program) or "same").splitlines()[0]
            except Exception as error:
                failures += 1
                verdict = f"FAILED: {type(error).__name__}: {' '.join(str(error).split())[:300]}"
            print(seed, check.__name__, verdict, flush=True)
        if seed == first:
            gc.freeze()  # Each full collection would go through all of PyTorch again.
    return failures


if __name__ == "__main__":
    first, end, *chosen = sys.argv[1:]
    sys.exit(bool(main(int(first), int(end), [CHECKS[name] for name in chosen or CHECKS])))
