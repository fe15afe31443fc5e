"""A kernel gives what its Python would give, or an error at the line that is to blame.

Each case is an expression, which is tried in a kernel and in an undecorated helper.
"""

import importlib.util
import linecache
import logging
import os
import sys
import textwrap
import threading
import types

import numpy as np
import pytest

import tiledsl as tile
from tiledsl.diagnostics import Code

PRELUDE = """
import collections, contextlib, contextvars, copy, dataclasses, datetime, enum, functools, importlib, itertools, json
import logging, math, numbers, operator, os, pathlib, random, secrets, sys, threading, time, types, uuid, warnings
from os import getenv
from random import randint
import numpy as np
import tiledsl as tile
torch = sys.modules.get("torch")

SCALE, NAME, UNUSED, TABLE = 1, "scale", 0, {"a": 1}
FILE = pathlib.Path(__file__).with_name("value.txt")
FILE.write_text("1")
variable, local, log = contextvars.ContextVar("variable", default=1), threading.local(), logging.getLogger("kernel")
local.value = 1
lookup, getter, values = TABLE.get, operator.attrgetter("gain"), TABLE.values()
setting = functools.partial(os.getenv, "PLAIN_PYTHON")

class Config:
    shift = 1
    def __init__(self):
        self.gain = self.other = 1
        self.__hidden = 1
        self.made = time.time()
    @property
    def from_environment(self):
        return int(os.getenv("PLAIN_PYTHON")) * self.__hidden
    @property
    def noise(self):
        return random.random()
    @functools.cached_property
    def loaded(self):
        return int(FILE.read_text()) + 0 * int(time.time())
    def __mul__(self, factor):
        return int(getenv("PLAIN_PYTHON")) * factor

class Lazy(dict):
    def __getattr__(self, name):
        return getattr(config, name)

class Proxy:
    def __getattribute__(self, name):
        return config.gain if name == "gain" else object.__getattribute__(self, name)

class Mode(enum.IntEnum):
    FAST = 1
    def scale(self):
        return SCALE

@dataclasses.dataclass
class Options:
    size: int = 1

@dataclasses.dataclass(frozen=True)
class Seeded:
    seed: float = dataclasses.field(default_factory=lambda: random.random())

config, lazy, proxy, options = Config(), Lazy(), Proxy(), Options()
listed, Preset = collections.UserList([1]), enum.Enum("Preset", {"SMALL": {"size": 1}})
if torch:
    torch_model = torch.nn.Module()
    torch_model.layers = torch.nn.Sequential(torch.nn.LayerNorm(1, 1))
    torch_model.named = torch.nn.ModuleDict({"a": torch.nn.LayerNorm(1, 1)})

def inner_import():
    import plain_settings
    return plain_settings.VALUE

def inner_from():
    from plain_settings import VALUE as value
    return value

def inner_environ():
    from os import environ
    return int(environ["PLAIN_PYTHON"])

def inner_random():
    from random import random
    return random()

def optional():
    try:
        return config.extra
    except AttributeError:
        return 1

def defaults(a=1, *, b=1):
    return a * b * defaults.factor
defaults.factor = 1

def default_generator(rng=random.Random(0)):
    return rng.random()

@functools.cache
def cached():
    return int(os.getenv("PLAIN_PYTHON")) + 0 * int(time.time())

def generated():
    yield int(os.getenv("PLAIN_PYTHON"))

def shuffled():
    items = [1, 2, 3]
    random.shuffle(items)
    return items[0]

def read():
    with open(FILE, encoding="utf-8") as file:
        return int(file.read())

def logged():
    log.warning("tracing %s", config)
    print("tracing", file=sys.stderr)
    with open(FILE.with_suffix(".log"), "a") as file:
        file.write("tracing")
    return 1

def swallowed(n):
    try:
        return int(n)
    except Exception:
        return 0

@functools.singledispatch
def dispatched(value):
    return 1
dispatched.register(int, abs)

def kind_of(value):
    match value:
        case True | (True, _):
            return 1
        case int():
            return 2
    return 3

@tile.function
def marked_kind_of(value):
    match value:
        case _ if value is False:
            return 1
    return 3

exec("def sourceless(): return random.random()")
exec("def unseen_is(value): return value is True")
exec("def unseen_type(value): return isinstance(value, int)")
"""
KERNELS = {
    "kernel": "def kernel(out, n, flag):\n    for _ in tile.grid(1):\n        out[0] = {}\n",
    "helper": "def helper(out, n, flag):\n    return {}\n"
    "def kernel(out, n, flag):\n    for _ in tile.grid(1):\n        out[0] = helper(out, n, flag)\n",
}


@pytest.fixture
def load(tmp_path, monkeypatch):
    def load(text):
        (path := tmp_path / "program.py").write_text(PRELUDE + textwrap.dedent(text))
        specification = importlib.util.spec_from_file_location("program", path)
        module = importlib.util.module_from_spec(specification)
        monkeypatch.setitem(sys.modules, "program", module)
        specification.loader.exec_module(module)
        return module

    settings = types.ModuleType("plain_settings")
    settings.VALUE = 1
    monkeypatch.setitem(sys.modules, "plain_settings", settings)
    monkeypatch.setenv("PLAIN_PYTHON", "1")
    return load


@pytest.fixture(params=KERNELS)
def program(request, load):
    def program(expression):
        if "torch" in expression:
            pytest.importorskip("torch")
        return load(KERNELS[request.param].format(expression))

    return program


def result(kernel, *arguments):
    out = np.zeros(1, np.float32)
    kernel(out, *(arguments or (3, True)))
    return out[0]


def traces(kernel):
    return sum(map(len, kernel._specializations._by_key.values()))


ENVIRONMENT, SETTINGS = "os.environ['PLAIN_PYTHON'] = '2'", "sys.modules['plain_settings'].VALUE = 2"
FOLLOWED = [
    ("int(os.getenv('PLAIN_PYTHON'))", ENVIRONMENT),
    ("int(getenv('PLAIN_' + 'python'.upper(), 5))", ENVIRONMENT),
    ("int(os.environ.get('PLAIN_PYTHON'))", ENVIRONMENT),
    ("int(os.getenv('PLAIN_ABSENT', 1))", "os.environ['PLAIN_ABSENT'] = '2'"),
    ("int(os.path.expandvars('$PLAIN_PYTHON'))", ENVIRONMENT),
    ("int(setting())", ENVIRONMENT),
    ("sum(map(int, map(os.getenv, ['PLAIN_PYTHON'])))", ENVIRONMENT),
    ("config.from_environment", ENVIRONMENT),
    ("config * 1", ENVIRONMENT),
    ("next(generated())", ENVIRONMENT),
    ("inner_environ()", ENVIRONMENT),
    ("cached()", ENVIRONMENT + "; cached.cache_clear()"),
    ("inner_import()", SETTINGS),
    ("inner_from()", SETTINGS),
    ("inner_from()", "sys.modules['plain_settings'] = types.SimpleNamespace(VALUE=2)"),
    ("importlib.import_module('plain_settings').VALUE", SETTINGS),
    ("__import__('plain_settings').VALUE", SETTINGS),
    ("sys.modules['plain_' + 'SETTINGS'.lower()].VALUE", SETTINGS),
    ("getattr(config, 'GAIN'.lower())", "config.gain = 2"),
    ("getattr(config, 'EXTRA'.lower(), 1)", "config.extra = 2"),
    ("functools.reduce(getattr, ['GAIN'.lower()], config)", "config.gain = 2"),
    ("1 + hasattr(config, 'extra')", "Config.extra = 0"),
    ("optional()", "config.extra = 2"),
    ("vars(options)['SIZE'.lower()]", "options.size = 2"),
    ("sum(options.__dict__.values())", "options.size = 2"),
    ("dataclasses.astuple(options)[0]", "options.size = 2"),
    ("copy.copy(options).size", "options.size = 2"),
    ("int('{0.gain}'.format(config))", "config.gain = 2"),
    ("globals()[NAME.upper()]", "SCALE = 2"),
    ("globals().get('LATER', 1)", "LATER = 2"),
    ("operator.attrgetter('GAIN'.lower())(config)", "config.gain = 2"),
    ("getter(config)", "config.gain = 2"),
    ("eval('SCALE * config.gain')", "SCALE = 2"),
    ("eval('SCALE * config.gain')", "config.gain = 2"),
    ("eval('int(os.getenv(\"PLAIN_PYTHON\"))')", ENVIRONMENT),
    ("lazy.gain", "config.gain = 2"),
    ("Mode.FAST.scale()", "SCALE = 2"),
    ("lookup('a')", "TABLE['a'] = 2"),
    ("sum(values)", "TABLE['a'] = 2"),
    ("defaults()", "defaults.__defaults__ = (2,)"),
    ("defaults()", "defaults.__kwdefaults__['b'] = 2"),
    ("defaults()", "defaults.__kwdefaults__ = {'b': 2}"),
    ("defaults()", "defaults.factor = 2"),
    ("1 + log.isEnabledFor(logging.DEBUG)", "log.setLevel(logging.DEBUG)"),
    ("proxy.gain", "config.gain = 2"),
    ("variable.get()", "variable.set(2)"),
    ("local.value", "local.value = 2"),
    ("read()", "FILE.write_text('2')"),
    ("json.loads(FILE.read_text())", "FILE.write_text('2')"),
    ("float(np.loadtxt(FILE))", "FILE.write_text('2')"),
    ("2 - os.path.exists(FILE)", "FILE.unlink()"),
    ("1 + (np.geterr()['under'] == 'warn')", "np.seterr(under='warn')"),
    ("torch.finfo(torch.get_default_dtype()).bits // 32", "torch.set_default_dtype(torch.float64)"),
    ("2 - torch.is_grad_enabled()", "torch.set_grad_enabled(False)"),
    ("torch.finfo().bits // 32", "torch.set_default_dtype(torch.float64)"),
    ("torch_model.layers[0].eps", "torch_model.layers[0].eps = 2"),
    ("torch_model.named['a'].eps", "torch_model.named['a'].eps = 2"),
    ("len(torch_model.layers)", "torch_model.layers.append(torch.nn.ReLU())"),
    ("sum(layer.eps for layer in torch_model.layers)", "torch_model.layers[0] = torch.nn.LayerNorm(1, 2)"),
    ("4 // next(torch_model.parameters()).dtype.itemsize", "torch_model.half()"),
    ("listed[0]", "listed[0] = 2"),
    ("Preset.SMALL.value['size']", "Preset.SMALL.value['size'] = 2"),
    ("dispatched('')", "dispatched.register(str, lambda _: 2)"),
    ("1 + torch.backends.cudnn.benchmark", "torch.backends.cudnn.benchmark = True"),
]


@pytest.fixture
def restored_settings():
    with np.errstate():
        yield
    os.environ.pop("PLAIN_ABSENT", None)
    logging.getLogger("kernel").setLevel(logging.NOTSET)
    if torch := sys.modules.get("torch"):
        torch.set_default_dtype(torch.float32)
        torch.set_grad_enabled(True)
        torch.backends.cudnn.benchmark = False


@pytest.mark.parametrize(("expression", "change"), FOLLOWED)
def test_a_change_is_followed(program, restored_settings, expression, change):
    module = program(expression)
    kernel = tile.kernel(module.kernel)
    assert result(kernel) == 1
    exec("UNUSED += 1; config.other += 1; ANOTHER = 0", vars(module))
    assert (result(kernel), traces(kernel)) == (1, 1)
    exec(change, vars(module))
    assert result(kernel) == 2


def test_each_thread_has_its_own_locals(program):
    module, found = program("local.value"), []
    kernel = tile.kernel(module.kernel)

    def other():
        module.local.value = 2
        found.append(result(kernel))

    assert result(kernel) == 1
    (thread := threading.Thread(target=other)).start()
    thread.join()
    assert [*found, result(kernel)] == [2, 1]


VOLATILE = """
random.random()
randint(0, 1)
np.random.randint(5)
np.random.rand(2)[0]
np.random.default_rng().random()
random.Random().random()
random.SystemRandom().random()
float(torch.rand(()))
float(torch.empty(()).uniform_())
time.time()
time.localtime().tm_hour
datetime.datetime.now().year
datetime.date.today().day
os.urandom(1)[0]
uuid.uuid4().int % 2
secrets.randbelow(2)
next(map(randint, [0], [1]))
eval('random.random()')
len(list(FILE.parent.glob('*')))
sourceless()
config.noise
Seeded().seed
inner_random()
shuffled()
default_generator()
"""
MISREAD = """
flag is True
flag is not False
True is flag
(n > 2) is flag
operator.is_(flag, True)
isinstance(flag, bool)
isinstance(n, (int, float))
isinstance(n, numbers.Integral)
isinstance(out.shape[0], int)
type(n) is int
type(flag) == bool
None is not flag is True
eval('flag is True')
(str(n), 1) == ('3', 1)
[*map(type, [n])] == [int]
n.__class__ is int
dispatched(n)
kind_of(flag)
kind_of(n)
kind_of((flag, 1))
marked_kind_of(flag)
{3: 1}.get(n, 0)
str(n) == '3'
len(f'{n}')
TABLE.get(f'{n}', 0)
str(flag).startswith('T')
'3' in repr(n)
swallowed(n)
unseen_is(flag)
unseen_type(n)
"""
REFUSED = [(line, Code.MUTATION) for line in VOLATILE.strip().splitlines()]
REFUSED += [(line, Code.NOT_CONSTANT) for line in MISREAD.strip().splitlines()]


@pytest.mark.parametrize(("expression", "code"), REFUSED)
def test_what_cannot_be_followed_is_refused(program, expression, code):
    with pytest.raises(tile.Error) as caught:
        result(tile.kernel(program(expression).kernel))
    (diagnostic,) = caught.value.diagnostics
    assert diagnostic.code == code and diagnostic.help
    location, lines = diagnostic.location, []
    while location:
        lines.append(linecache.getline(location.file, location.line))
        location = location.caller
    assert any(expression in line for line in lines)


HARMLESS = """
math.sqrt(4) + np.log2(8) + np.finfo(np.float32).bits
np.random.default_rng(0).integers(100)
np.random.RandomState(0).rand() < 2
random.Random(0).randint(0, 100)
int(torch.randint(9, (), generator=torch.Generator().manual_seed(0))) + torch.finfo(torch.float16).bits
dataclasses.replace(Options(), size=5).size + functools.reduce(operator.add, [1, 2])
datetime.timedelta(minutes=1).seconds + len(os.path.join('a', 'b'))
logged()
config.loaded
eval('n + 1')
(n is None) + (flag is not None) + (n is True) + (out is True)
isinstance(n, tuple) + isinstance(out.ndim, int) + isinstance(out[0], int) + np.isscalar(n)
(out.dtype == np.float32) + (out.dtype in (np.float16, np.float32))
kind_of(True) + kind_of(None) + kind_of((False, 1))
len([f'{n}', str(flag)])
unseen_is(True) + unseen_type(3)
{os.getenv: 1, time.time: 2}.get(time.time, 0)
"""


@pytest.mark.parametrize("expression", HARMLESS.strip().splitlines())
def test_harmless_python_gives_its_own_result(program, expression):
    module = program(expression)
    kernel = tile.kernel(module.kernel)
    found = result(kernel)
    assert found == eval(expression, vars(module), {"out": np.zeros(1, np.float32), "n": 3, "flag": True})
    assert (result(kernel), traces(kernel)) == (found, 1)


def test_pure_calls_add_nothing_to_a_warm_call(program):
    kernel = tile.kernel(program("math.sqrt(np.pi) + np.random.default_rng(0).random() + len(str(math.e))").kernel)
    result(kernel)
    ((specialization,),) = kernel._specializations._by_key.values()
    assert len(specialization.is_current.__self__.tests) <= 1, "only the code of the helper is compared"


def test_a_helper_gets_its_own_code_back(load):
    module = load(KERNELS["helper"].format("inner_import() + (flag is True)"))
    before = module.helper.__code__, module.inner_import.__code__
    with pytest.raises(tile.Error):
        result(tile.kernel(module.kernel))
    assert (module.helper.__code__, module.inner_import.__code__) == before


def test_an_edited_helper_runs_as_it_was_imported(load, tmp_path):
    module = load(KERNELS["helper"].format("n + 2"))
    kernel = tile.kernel(module.kernel)
    path = tmp_path / "program.py"
    path.write_text(path.read_text().replace("n + 2", "n * 2  "))
    assert result(kernel) == 5


def test_state_behind_a_constant_is_followed(load):
    module = load("""
        @dataclasses.dataclass(frozen=True)
        class Holder:
            config: Config
            read: object

        def kernel(out, holder: tile.Const[Holder]):
            for _ in tile.grid(1):
                out[0] = holder.config.gain * holder.read()
    """)
    state, kernel = [1], tile.kernel(module.kernel)
    holder = module.Holder(module.config, lambda: state[0])
    assert result(kernel, holder) == 1
    module.config.gain = 2
    assert result(kernel, holder) == 2
    state[0] = 3
    assert result(kernel, holder) == 6
    module.config.gain = np.array(1, object)
    with pytest.raises(tile.Error, match="mutable ndarray"):
        result(kernel, module.Holder(module.config, lambda: 1))


def test_a_torch_module_may_be_described_but_its_tensors_not_read(load):
    torch = pytest.importorskip("torch")
    module = load("""
        def kernel(out, layer: tile.Const[object], reads: tile.Const[bool] = False):
            for _ in tile.grid(1):
                out[0] = (layer.bias * 2).item() if reads else layer.weight.shape[1] + (layer.bias is None)
    """)
    kernel, layer = tile.kernel(module.kernel), torch.nn.Linear(4, 1)
    assert result(kernel, layer) == 4
    with pytest.raises(tile.Error, match="mutable Parameter"):
        result(kernel, layer, True)
    layer.weight.data = torch.zeros(1, 6)
    assert result(kernel, layer) == 6
    layer.bias = None
    assert result(kernel, layer) == 7


def test_a_counter_outside_is_refused_if_the_kernel_depends_on_it(load):
    module = load("""
        CALLS, SEEN, MEMO = 0, [], {}

        def count():
            global CALLS
            CALLS += 1
            SEEN.append(1)

        def counting(out, n, flag):
            count()
            for _ in tile.grid(1):
                out[0] = 1

        def remembering(out, n, flag):
            value = MEMO.setdefault("a", 7)
            for _ in tile.grid(1):
                out[0] = value

        def drawing(out, n, flag):
            count()
            for _ in tile.grid(1):
                out[0] = CALLS
    """)
    counting = tile.kernel(module.counting)
    assert [result(counting), result(counting), module.CALLS] == [1, 1, 1]
    assert result(tile.kernel(module.remembering)) == 7
    with pytest.raises(tile.Error, match="tracing changes"):
        result(tile.kernel(module.drawing))


CHANGED_IN_A_LOOP = [
    ("itertools.count()", "next(state)"),
    ("itertools.cycle([1]); next(state); next(state)", "next(state)"),
    ("itertools.repeat(1)", "state.__next__()"),
    ("map(abs, itertools.count())", "next(state)"),
    ("enumerate([1, 2, 3, 4])", "next(state)[0]"),
    ("(k for k in [1, 2, 3, 4])", "next(state)"),
    ("(k for k in [1, 2, 3, 4])", "max(state, default=0)"),
    ("itertools.count().__next__", "state()"),
    ("functools.partial(next, itertools.count())", "state()"),
    ("[1, 2, 3, 4].pop", "state()"),
    ("collections.deque([1, 2, 3])", "state.rotate() or state[0]"),
    ("random.Random(0)", "state.random()"),
    ("random.Random(0).random", "state()"),
    ("np.random.default_rng(0)", "state.random()"),
    ("np.zeros(2)", "np.add(state, 1, out=state)[0]"),
    ("torch.zeros(())", "float(state.add_(1))"),
    ("Derived()", "state.bump()"),
    ("Derived()", "state.bump_class()"),
    ("Derived()", "state.bump_global()"),
    ("None", "bump_attribute()"),
    ("None", "bump_default()"),
    ("None", "bump_module()"),
    ("None", "variable.set(variable.get() + 1) and 1"),
]
STATEFUL = """
import plain_settings

class Base:
    __slots__ = ("value",)
    count = 0

class Derived(Base):
    __slots__ = ()
    def __init__(self):
        self.value = 0
    def bump(self):
        self.value += 1
        return self.value
    def bump_class(self):
        Base.count += 1
        return Base.count
    def bump_global(self):
        global SCALE
        SCALE += 1
        return SCALE

def bump_attribute():
    defaults.factor += 1
    return defaults.factor

def bump_default(seen=[]):
    seen.append(0)
    return len(seen)

def bump_module():
    plain_settings.VALUE += 1
    return plain_settings.VALUE

def kernel(out, n, flag):
    for _ in tile.grid(1):
        total = 0.0
        state = {}
        {}
            total += {}
        out[0] = total
"""


@pytest.mark.parametrize("header", ["for _iteration in range(n):", "if flag:"])
@pytest.mark.parametrize(("state", "use"), CHANGED_IN_A_LOOP)
def test_hidden_changes_in_a_run_time_block_are_refused(load, header, state, use):
    if "torch" in state:
        pytest.importorskip("torch")
    with pytest.raises(tile.Error, match="changed in place") as caught:
        result(tile.kernel(load(STATEFUL.format(state, header, use)).kernel))
    assert header in str(caught.value)


def test_a_generator_may_serve_a_grid_of_one_iteration_only(load):
    module = load("""
        def kernel(out, count: tile.Const[int]):
            rng = random.Random(0)
            for i in tile.grid(count):
                out[i] = rng.randint(0, 99)
    """)
    assert result(tile.kernel(module.kernel), 1) == module.random.Random(0).randint(0, 99)
    with pytest.raises(tile.Error, match="`rng` is changed in place"):
        result(tile.kernel(module.kernel), 2)


def test_an_exception_cannot_leave_a_run_time_branch(load):
    module = load("""
        def kernel(out, n, flag):
            for _ in tile.grid(1):
                try:
                    if n > 5:
                        raise ValueError
                    out[0] = 1
                except ValueError:
                    out[0] = 2
    """)
    with pytest.raises(tile.Error, match="is caught outside it"):
        result(tile.kernel(module.kernel))
