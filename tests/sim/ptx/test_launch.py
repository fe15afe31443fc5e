"""Launch checks, malformed PTX, printing, and where errors point."""

import pickle

import pytest

from tests.sim.ptx.harness import launch, module, reports
from tiledsl.sim.ptx import Memory, run


def string(name, text):
    return f".global .b8 {name}[{len(text) + 1}] = {{{', '.join(map(str, text.encode()))}}};"


@pytest.mark.parametrize(
    "options",
    [{"threads": 1025}, {"threads": 0}, {"blocks": 0}, {"blocks": 3, "cluster": 2}, {"shared": 228 * 1024}],
    ids=str,
)
def test_launches_that_the_driver_refuses(options):
    with reports("invalid"):
        launch("", **options)


@pytest.mark.parametrize("arguments", [[], [bytes(4)], [bytes(8)] * 2])
def test_arguments_must_match_the_parameters(arguments):
    with reports("invalid", match="argument"):
        run(module("", [0]), arguments, Memory(), blocks=1, threads=1, shared_bytes=0)


@pytest.mark.parametrize(
    ("body", "kind"),
    [
        ("frobnicate.b32 %r0, %r1;", "unsupported"),
        ("add.sideways.s32 %r0, %r1, %r2;", "unsupported"),
        ("call missing;", "unsupported"),
        ("add.s32 %r0, %r1;", "invalid"),
        ("add.s32 %r0, %r1, %d0;", "invalid"),
        ("add.s32 %r0, %r1, %r999;", "invalid"),
        ("{ .reg .b32 inner; } mov.b32 %r0, inner;", "invalid"),
        ("bra nowhere;", "invalid"),
        ("ld.global.b32 %r0, %d0;", "invalid"),
        ("ld.global.v2.b32 {%r0}, [%d0];", "invalid"),
        ("???", "invalid"),
    ],
)
def test_bad_instructions_are_errors_even_if_never_reached(body, kind):
    with reports(kind) as caught:
        launch(f"ret;\n{body}")
    assert module(f"ret;\n{body}").splitlines()[caught.value.ptx_line - 1] == body


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("trap;", (None, None, None)),
        (".loc 1 7 3\n trap;", ("//a/kernel.py", 7, 3)),
        (".loc 1 7 3\n call fail;", ("//a/kernel.py", 7, 3)),
        (
            """.loc 1 7 3
            .loc 2 20 1, function_name $L__a, inlined_at 1 7 3
            .loc 2 30 5, function_name $L__b, inlined_at 2 20 1
            trap;""",
            ("//a/kernel.py", 7, 3),
        ),
    ],
)
def test_errors_point_at_the_outermost_call(body, expected):
    with reports("trap") as caught:
        launch(body, prelude='.file 1 "//a/kernel.py"\n.file 2 "library.py"\n.func fail() {\n.loc 2 9 9\n trap; }')
    error = pickle.loads(pickle.dumps(caught.value))
    assert (error.file, error.line, error.column) == expected


def test_escapes_in_file_names():
    with reports("trap") as caught:
        launch(".loc 1 2 3\n trap;", prelude=r'.file 1 "caf\303\251 \"a\".py"')
    assert caught.value.file == 'café "a".py'


def test_printing(capsys):
    body = """{ .local .align 8 .b8 values[32]; .param .b64 a; .param .b64 b; .param .b32 result;
        not.b32 %r0, %thread; st.local.b32 [values], %r0; st.local.f64 [values+8], 0d4004000000000000;
        mov.u64 %d0, word; st.local.b64 [values+16], %d0; st.local.b64 [values+24], 1099511627776;
        mov.u64 %d0, format; st.param.b64 [a], %d0; mov.u64 %d0, values; cvta.local.u64 %d0, %d0; st.param.b64 [b], %d0;
        call.uni (result), vprintf, (a, b); }"""
    prelude = ".extern .func (.param .b32 r) vprintf(.param .b64 a, .param .b64 b);"
    launch(body, threads=2, prelude=prelude + string("format", "%3d %.2f %s %llu%%\n") + string("word", "ok"))
    assert capsys.readouterr().out == f" -1 2.50 ok {2**40}%\n -2 2.50 ok {2**40}%\n"


def test_a_failed_assertion_gives_its_message():
    body = """{ .param .b64 a; .param .b32 n; mov.u64 %d0, text; st.param.b64 [a], %d0;
        setp.eq.u32 %p0, %thread, 200; @%p0 call __assertfail, (a, a, n, a, a); }"""
    parameters = ", ".join(f".param .b{bits} p{n}" for n, bits in enumerate([64, 64, 32, 64, 64]))
    prelude = f".extern .func __assertfail({parameters});" + string("text", "x > 0")
    launch(body, threads=200, prelude=prelude)
    with reports("trap") as caught:
        launch(body, threads=201, prelude=prelude)
    assert caught.value.message == "x > 0"
