"""Whatever a forward pass changes is carried as state, has no effect, or is refused by name."""

import collections
import itertools
import random
import site
import sys
import textwrap
import types

import numpy as np
import pytest
import torch
from torch import nn
from torch.export import Dim

import devir
from devir.frontend.model import import_entries
from devir.frontend.state.snapshot import Snapshot

from support.eager import imported

INPUTS = [torch.tensor([1.0, 2.0]) * n for n in (1, -2, 3, 5)]


class Slotted:
    __slots__ = ("h",)


def module(init, forward, **methods):
    """Each has global variables of its own."""
    scope = {"torch": torch, "nn": nn, "np": np, "random": random, "z": lambda: torch.zeros(2)}
    scope |= {
        "NS": types.SimpleNamespace,
        "deque": collections.deque,
        "count": itertools.count,
        "Slotted": Slotted,
    }
    bodies = {"__init__(s)": f"nn.Module.__init__(s)\n{init}", "forward(s, x)": forward}
    bodies |= {f"{name}(s, x)": body for name, body in methods.items()}
    text = "".join(f" def {head}:\n{textwrap.indent(body, '  ')}\n" for head, body in bodies.items())
    exec(f"class M(nn.Module):\n{text}", scope)
    torch.manual_seed(0)
    return scope["M"]()


def assert_untouched(before):
    after = before.again()
    assert after.slots.keys() == before.slots.keys()
    assert all(after.slots[path].value is slot.value for path, slot in before.slots.items())


BUFFER = "s.register_buffer('h', z())"
RIGHT = {
    "attribute": ("s.h = z()", "s.h = s.h + x; return s.h"),
    "data": (BUFFER, "old = s.h.data; view = s.h[:1]; s.h.data = s.h + x; return s.h + old + view"),
    "parameter": ("s.p = nn.Parameter(z())", "s.p.data += x; s.p.data = s.p * 2; return s.p.data + s.p"),
    "scalar attribute": ("s.n = torch.tensor(0)", "s.n += 1; return x * s.n"),
    "object": ("s.c = NS(d={'k': [z()]})", "s.c.d['k'][0] = s.c.d['k'][0] + x; return s.c.d['k'][0]"),
    "new object": ("s.c = NS(h=z())", "s.c = NS(h=s.c.h + x); return s.c.h"),
    "slots": ("s.c = Slotted(); s.c.h = z()", "s.c.h = s.c.h + x; return s.c.h"),
    "list in place": ("s.l = [z(), z()]", "s.l[0].add_(x); s.l.reverse(); return s.l[1] * 1"),
    "tuple": ("s.t = (z(),) * 2", "h, c = s.t; s.t = (h + c + x, c - x); return s.t"),
    "deque": ("s.q = deque([z()] * 3, 3)", "s.q.append(x); return s.q[0] + s.q[1] * 2"),
    "shared": (f"{BUFFER}; s.g = s.h", "s.h = s.h + x; return s.h + s.g * 10"),
    "both shared": (f"{BUFFER}; s.g = s.h", "y = s.g + s.h; s.h = s.g = y + x; return y"),
    "view of another": ("s.g = torch.ones(4); s.h = s.g[1:3]", "s.h = s.h + x; return s.h + s.g[:2]"),
    "expanded": ("s.h = torch.zeros(1).expand(2)", "s.h = s.h + x; return s.h"),
    "global": ("global h; h = z()", "global h; h = h + x; return h"),
    "class attribute": ("type(s).h = z()", "type(s).h = s.h + x; return s.h"),
    "unregistered module": ("s.l = [nn.BatchNorm1d(1)]", "return s.l[0](x[:, None]) + s.l[0].running_mean"),
    "counter": ("s.n = 0; s.d = {'n': 0}; s.a = np.zeros(1)", "s.n += 1; s.d['n'] += 2; s.a += 1; return x"),
    "counter and state": (f"{BUFFER}; s.n = 0", "s.n += 1; s.h.add_(x); return s.h * 1"),
    "harmless branch": ("s.n = 0", "s.n += 1\nif s.n % 3 == 0: s.text = f'{s.n} calls'\nreturn x + 1"),
    "bounded log": ("s.l = []", "s.l.append(1)\nif len(s.l) > 9: s.l.pop(0)\nreturn x + 1"),
    "statistics": ("s.l = []", "s.l.append(2); s.m = int(sum(s.l) / len(s.l)), max(s.l); return x + 1"),
    "old formatting": ("s.n = 0", "s.n += 1; s.text = '%d: %.2f %s' % (s.n, s.n / 2, s.n); return x + 1"),
    "text beside names": (
        "s.n = 0; s.fc1 = nn.Sequential(nn.ReLU()); s.norm = 'l2'",
        "s.n += 1; print('fc', f'call {np.mean(s.n)}', s.norm); s.fc1.zero_grad(); return s.fc1(x)",
    ),
    "logging": ("s.n = 0", "import logging; s.n += 1; logging.getLogger().error('%d', s.n); return x + 1"),
    "array of objects": ("s.a = np.empty(1, object); s.a[0] = z()", "s.a[0] = s.a[0] + x; return s.a[0]"),
    "deep copy": ("s.l = [z()]", "import copy; old = copy.deepcopy(s.l); s.l[0] += x; return old[0]"),
    "idle move": (f"{BUFFER}; s.l = nn.Linear(2, 2)", "s.to(x.device, x.dtype); return s.l(s.h.add_(x))"),
    "flag": ("s.warned = False", "if not s.warned: s.warned = True\nreturn x + 1"),
    "log": ("s.log = []; s.last = None; s.sum = 0", "s.log.append(x); s.last = x; s.sum += x; return -x"),
    "read back": ("s.t = None", "s.t = x * 2; s.n = x.shape[0]; return s.t * s.n"),
    "lazy table": ("s.t = None", "if s.t is None: s.t = torch.tensor([3.0, 4.0]).cos()\nreturn x * s.t"),
    "lazy buffer": ("s.register_buffer('t', None)", "if s.t is None: s.t = torch.arange(2)\nreturn x * s.t"),
    "unused iterator": ("s.c = count()", "s.n = next(s.c); return x + 1"),
    "constant number": ("s.k = torch.tensor(1)", "return x[: int(s.k)] * float(s.k * 2) if s.k > 0 else x"),
    "position": ("s.k = torch.tensor(0); s.c = torch.zeros(4, 2)", "s.c[s.k] = x; s.k += 1; return s.c * 1"),
    "literal": ("", "t = torch.tensor([1.0, 2.0]); t += x; return t"),
    "new array": ("", "t = torch.from_numpy(np.ones(2, 'f4')); t += x; return t"),
    "tensor's attribute": ("s.h = z(); s.h.m = z()", "s.h.m = s.h.m + x; return s.h.m"),
    "parameter's attributes": (
        "s.w = nn.Parameter(z()); s.w.m = z(); s.w.k = 3; s.w.calls = 0",
        "s.w.m = s.w.m + x; s.w.calls += 1; return s.w.m * getattr(s.w, 'k', 1) + s.w",
    ),
    "attribute named like a memo": (
        f"{BUFFER}; s.h.k_memo = z()",
        "s.h.k_memo = s.h.k_memo + x; return s.h.k_memo",
    ),
    "attribute of shared state": (
        "s.g = z(); s.h = s.g[:]; s.h.k = 3",
        "s.h.data = s.h + x; return s.h * getattr(s.h, 'k', 1)",
    ),
    "counter beside a mask": ("s.n = 0", "s.n += 1; y = x * 1; y[x > 0] = y[x > 0] * 2; return y"),
    "idle attribute": ("s.h = nn.Buffer(z()); s.h.note = 1", "s.h = s.h + x; s.h.note = 2; return s.h"),
    "padded number": ("s.n = 0", "s.n += 1; s.text = f'step {s.n:04}'; return x + 1"),
    "max_norm of other orders": (
        "s.e = nn.ModuleList(nn.Embedding(5, 3, max_norm=0.2, norm_type=p) for p in (0, -1e999))",
        "return [e(x.long() % 5) for e in s.e]",
    ),
    "data of two names": ("s.a = s.b = z()", "s.a.data = s.a + x; return s.b * 1"),
    "max_norm": (
        "s.e = nn.Embedding(5, 3, max_norm=1.5); s.b = nn.EmbeddingBag(5, 3, max_norm=1, norm_type=1)",
        "i = (x.long() % 5).repeat(2, 1); return s.e(i), s.b(i), s.e.weight + s.b.weight",
    ),
    "weight norm": ("s.l = nn.utils.weight_norm(nn.Linear(2, 2))", "return s.l(x)"),
    "lstm": ("s.l = nn.LSTM(2, 2); s.t = (z()[None],) * 2", "y, s.t = s.l(x[None], s.t); return y"),
}
REFUSED = {
    "offset": ("s.offset = 0", "s.offset += 2; return x * s.offset", "'offset'.*register_buffer"),
    "late": ("s.n = 0", "s.n += 1; return x * 2 if 100 < s.n < 200 else x", "'n'"),
    "length": ("s.l = []", "s.l.append(1); return x * 2 if len(s.l) == 50 else x", "'l'"),
    "converted": ("s.n = 0", "s.n += 1; return x * int(s.n / 50)", "'n'"),
    "as a key": ("s.n = 0; s.d = {'50': 2}", "s.n += 1; return x * s.d.get(str(s.n), 1)", "'n'"),
    "as text": ("s.n = 0", "s.n += 1; return x * 2 if f'{s.n}' == '50' else x", "'n'"),
    "in a key": ("s.n = 0; s.d = {'step50': 2}", "s.n += 1; return x * s.d.get(f'step{s.n}', 1)", "'n'"),
    "in a set": ("s.n = 0", "s.n += 1; return x * 2 if 'a%03d_b' % s.n in {'a050_b', 'c'} else x", "'n'"),
    "after a prefix": (
        "s.n = 0; s.p = 'k'; s.k50 = 2",
        "s.n += 1; return x * getattr(s, '{}{}'.format(s.p, s.n), 1)",
        "'n'",
    ),
    "last digit": ("s.n = 0", "s.n += 1; return x * 2 if f'at {s.n}'.endswith('0') else x", "'n'"),
    "digits": ("s.n = 0", "s.n += 1; return x * 2 if len(str(s.n)) > 3 else x", "'n'"),
    "checked type": ("s.n = 0", "s.n += 1; return x * 2 if isinstance(s.n, int) and s.n > 50 else x", "'n'"),
    "iterator in a key": ("s.c = count(); s.d = {'k5': 2}", "return x * s.d.get(f'k{next(s.c)}', 1)", "'c'"),
    "on a buffer": (BUFFER, "s.h.n = getattr(s.h, 'n', 0) + 1; return x * s.h.n", "'h.n'"),
    "on new state": (
        f"{BUFFER}; s.h.n = 0",
        "h = s.h + x; h.n = s.h.n + 1; s.h = h; return h * h.n",
        "'h.n'",
    ),
    "on old state": (
        f"{BUFFER}; s.h.n = 2",
        "y = x * getattr(s.h, 'n', 1); s.h = s.h + x; return y",
        "'h.n'",
    ),
    "only on new state": (
        BUFFER,
        "h = s.h + x; h.n = getattr(s.h, 'n', 0) + 1; s.h = h; return h if h.n < 50 else x",
        "'h.n'",
    ),
    "after a formatted word": (
        "s.n = 0; s.d = {'b50': 2}",
        "s.n += 1; return x * s.d.get(f'{1 if s.d is None else \"b\"}{s.n}', 1)",
        "'n'",
    ),
    "gradient": ("s.w = nn.Parameter(z()); s.w.grad = z()", "s.w.grad += x; return x", "grad.*use a buffer"),
    "generator": ("s.g = torch.Generator()", "return x + torch.randn(2, generator=s.g)", "random numbers"),
    "in a name": ("s.n = 0; s.k0 = 1", "s.n += 1; return x * getattr(s, 'k%d' % (s.n // 50))", "'n'"),
    "as a divisor": ("s.n = 0", "s.n += 1; return x % (s.n // 50 + 1)", "'n'"),
    "cast": ("s.w = nn.Parameter(z() + 0.1)", "y = x * s.w.float(); s.half(); return y", "'w'"),
    "limit": ("s.n = 0", "s.n += 1; assert s.n < 100; return x", "'n'"),
    "first call": ("s.first = True", "y = x * (2 if s.first else 3); s.first = False; return y", "'first'"),
    "array": ("s.a = np.zeros(1)", "s.a += 1; return x * float(s.a[0])", "'a'"),
    "global": ("global n; n = 0", "global n; n += 1; return x * n", "'n'"),
    "set": ("s.seen = set()", "y = x * len(s.seen); s.seen.add(1); return y", "'seen'"),
    "event": (
        "import threading; s.e = threading.Event()",
        "y = x * (2 if s.e.is_set() else 3); s.e.set(); return y",
        "'e",
    ),
    "context variable": (
        "import contextvars; s.v = contextvars.ContextVar('v', default=0)",
        "s.v.set(s.v.get() + 1); return x * s.v.get()",
        "'v",
    ),
    "iterator": ("s.c = count()", "return x * next(s.c)", "'c'"),
    "random": ("", "return x * 2 if random.random() < 1e-9 else x", "'random'"),
    "queue": ("s.q = []", "s.q.append(x); return s.q.pop(0) if len(s.q) > 5 else x", "'q"),
    "delay": ("s.a = s.b = None", "y = x if s.b is None else s.b; s.b, s.a = s.a, x; return y", "'a'"),
    "none": ("s.h = None", "if s.h is None: s.h = x * 1\nreturn x - s.h", "'h', which has none at first"),
    "number at first": ("s.h = 0", "s.h = s.h + x; return s.h", "'h'"),
    "lazy state": ("s.h = None", "if s.h is None: s.h = z()\ns.h += 1; return x + s.h", "'h'"),
    "growing": ("s.h = z()", "s.h = torch.cat([s.h, x]); return s.h.sum()", "another shape or dtype to 'h'"),
    "growing data": (BUFFER, "s.h.add_(1); s.h.data = torch.cat([s.h, x]); return s.h.sum()", "to 'h'"),
    "left shared": ("s.a, s.b = z(), z()", "s.a += x; y = s.b * 1; s.b = s.a; return y", "'b' sharing"),
    "starts shared": ("s.a = s.b = z()", "s.a += x; s.a = s.a * 2; return s.b", "'a' shares memory"),
    "strides that as_strided reads": (
        "s.h = torch.arange(4.0).view(2, 2)",
        "y = s.h.as_strided((2,), (1,)) * x; s.h = s.h.T.contiguous().T; return y",
        "other strides to 'h'",
    ),
    "strides that leave memory shared": (
        "s.a, s.b = torch.eye(2), torch.eye(2)",
        "s.b += x; y = s.a * 1; s.b = s.a; s.a = s.a.T.contiguous().T; return y",
        "other strides to 'a'",
    ),
    "strides that are passed on": (
        "s.a, s.b = torch.eye(2), torch.eye(2)",
        "s.b.flatten()[:2] += x; y = s.b * 1; s.a, s.b = (s.a + x).T, s.a; return y",
        "other strides to 'a'",
    ),
    "set_": ("s.h = z()", "s.h.set_(s.h + x); return s.h * 1", "changes the shape or strides"),
    "number of state": ("s.k = torch.tensor(0)", "n = int(s.k + 1); s.k += 1; return x * n", "'k' change"),
    "loop on state": ("s.k = torch.tensor(0)", "while s.k < 3: s.k += 1", "depends on a tensor's values"),
    "array as a tensor": ("s.a = np.zeros(2, 'f4')", "return torch.from_numpy(s.a).add_(x)", "array 'a'"),
    "array of a tensor": ("s.h = z(); s.a = s.h.numpy()", "s.a += 1; return s.h + x", "array 'a'"),
    "data of two names": ("s.a = s.b = z()", "s.a.data = s.a + x; s.b = s.b * 2; return s.a", "one tensor"),
    "read by Python": ("s.h = z()", "n = s.h.tolist()[0]; s.h = s.h + x; return x * n", "'h' change"),
}


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("case", RIGHT)
@pytest.mark.parametrize("is_in_closure", [False, True])
def test_eagers_answers(case, is_in_closure):
    model = module(*RIGHT[case])
    before = Snapshot([("", model)])
    run = imported((lambda x: model(x)) if is_in_closure else model, INPUTS[0])
    assert_untouched(before)
    with torch.no_grad():
        for x in INPUTS:
            torch.testing.assert_close(run(x), model(x.clone()))
    assert case != "weight norm" or "devir.state" not in str(run.module)


@pytest.mark.parametrize("case", REFUSED)
def test_refusals(case):
    *source, message = REFUSED[case]
    model = module(*source)
    before = Snapshot([("", model)])
    with pytest.raises(devir.Error, match=message):
        imported(model, INPUTS[0])
    assert_untouched(before)


def test_a_failure_leaves_no_mark():
    model = module(
        "s.l = [z()]; s.n = torch.tensor(0); s.a = np.zeros(1)", "s.n += 1; s.a += 1; s.l += [x]; 1 / 0"
    )
    before = Snapshot([("", model)])
    with pytest.raises(devir.Error, match="ZeroDivisionError"):
        imported(model, INPUTS[0])
    assert_untouched(before)
    assert model.n == model.a == 0


def test_a_refusal_leaves_no_mark_on_context_variables_and_generators():
    model = module(
        "import contextvars; s.v = contextvars.ContextVar('v'); s.g = torch.Generator().manual_seed(1)",
        "s.v.set(s.v.get(0) + 1); s.g.manual_seed(2); return x * s.v.get()",
    )
    with pytest.raises(devir.Error, match="'v"):
        imported(model, INPUTS[0])
    assert (model.v.get(None), model.g.initial_seed()) == (None, 1)


INSTALLED = """
import functools, torch
calls, tables, seen = 0, {}, ()

@functools.cache
def ramp(n):
    return torch.arange(n)

class Cached(torch.nn.Module):
    def forward(self, x):
        return x * tables.setdefault(2, torch.ones(2) * 3) + ramp(2)

class Counting(torch.nn.Module):
    def forward(self, x):
        global calls
        calls += 1
        return x * calls

class Remembering(torch.nn.Module):
    def forward(self, x):
        global seen
        seen += (1,)
        return x * len(seen)
"""


def test_the_global_variables_of_an_installed_model(monkeypatch):
    package = types.ModuleType("installed")
    package.__file__ = f"{site.getsitepackages()[0]}/installed.py"
    monkeypatch.setitem(sys.modules, "installed", package)
    exec(compile(INSTALLED, package.__file__, "exec"), vars(package))
    run = imported(package.Cached(), INPUTS[0])
    assert run(INPUTS[0]).tolist() == package.Cached()(INPUTS[0]).tolist() == [3, 7]
    with pytest.raises(devir.Error, match=r"'installed\.calls'"):
        imported(package.Counting(), INPUTS[0])
    with pytest.raises(devir.Error, match=r"'installed\.calls'"):
        imported(type("Own", (package.Counting,), {})(), INPUTS[0])
    with pytest.raises(devir.Error, match=r"'installed\.seen"):
        imported(package.Remembering(), INPUTS[0])
    assert package.seen == ()
    assert package.calls == 0


@pytest.mark.parametrize(
    ("file", "is_followed"),
    [("other/site-packages/package/a.py", False), ("package/a.py", False), ("app/a.py", True)],
)
def test_the_code_of_a_package_is_not_followed_wherever_it_is_installed(
    file, is_followed, tmp_path, monkeypatch
):
    (tmp_path / "package-1.dist-info").mkdir()
    (tmp_path / "package-1.dist-info/RECORD").write_text("package/a.py,sha256=0,1\n")
    monkeypatch.syspath_prepend(tmp_path)
    scope = {"table": [1]}
    exec(compile("def function(): return table", tmp_path / file, "exec"), scope)
    assert ("table" in Snapshot([("", scope["function"])]).slots) == is_followed


@pytest.mark.parametrize("key", ["x.shape[0]", "x.shape", "f'n{x.shape[0]}'"])
def test_a_dynamic_size_is_no_key(key):
    model = module("s.d = {5: 2, 'n5': 2}", f"print(f'{{x.shape}}'); return x * s.d.get({key}, 1)")
    with pytest.raises(devir.Error, match=r"as a key.*make the size static"):
        imported(model, INPUTS[0], dynamic_shapes=({0: Dim.DYNAMIC},))


def test_a_remembered_size_may_only_save_work():
    dynamic = {"dynamic_shapes": ({0: Dim.DYNAMIC},)}
    table = "n = x.shape[0]\nif n > s.n: s.n, s.t = n, torch.arange(n)\nreturn x * s.t[:n]"
    run = imported(module("s.n, s.t = 0, None", table), INPUTS[0], **dynamic)
    assert run(torch.ones(3)).tolist() == [0, 1, 2]
    with pytest.raises(devir.Error, match="'n'"):
        imported(module("s.n = None", "s.n = s.n or x.shape[0]; return x / s.n"), INPUTS[0], **dynamic)


def test_changes_to_arguments():
    def keeps(x, cache):
        cache["k"] = cache["k"] + x

    def returns(features):
        features["y"] = features["x"] * 2
        return features

    def rebinds(x):
        x.data = x + 1

    with pytest.raises(devir.Error, match=r"stores a tensor in its argument, at 'cache\['k'\]'"):
        imported(keeps, INPUTS[0], {"k": INPUTS[1]})
    assert imported(returns, {"x": INPUTS[0]})({"x": INPUTS[0]})["y"].tolist() == [2, 4]
    x = torch.zeros(2)
    devir.compile(rebinds, (x,))(x)
    assert x.tolist() == [1, 1]


def test_what_one_entry_changes_may_not_steer_another():
    entries = {name: {"args": INPUTS[:1]} for name in ("forward", "other")}
    import_entries(module("s.n = 0", "s.n += 1; return x", other="s.n = 0"), entries)
    with pytest.raises(devir.Error, match="'scale'"):
        import_entries(module("s.scale = 1", "return x * s.scale", other="s.scale = 2"), entries)
